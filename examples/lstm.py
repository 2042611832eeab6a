"""Trains an LSTM to predict a text's next character, and then lets it write:

dpt-launch -n 2 examples/lstm.py --data book.txt
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

LENGTH, BATCH_SIZE, TEMPERATURE = 64, 32, 0.6

parser = argparse.ArgumentParser(description="Train an LSTM language model, and sample from it.")
parser.add_argument("--data", type=Path, default=__file__, help="UTF-8 text (default: this file)")
for name, default in {"steps": 500, "width": 128, "sample-length": 300}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
options = parser.parse_args()
if min(options.steps, options.width, options.sample_length) < 1:
    parser.error("--steps, --width and --sample-length must be at least 1")
is_main = dpt.distributed.get_rank() == 0
sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may lack the text's characters

try:
    text = options.data.read_text("utf-8-sig")
except (OSError, UnicodeError) as error:
    sys.exit(f"error: cannot read {options.data} as UTF-8 text: {error}")
if len(text) <= LENGTH:
    sys.exit(f"error: {options.data} has {len(text)} characters; it needs more than {LENGTH}.")
id_of = {character: i for i, character in enumerate(sorted(set(text)))}
alphabet, ids = list(id_of), np.fromiter(map(id_of.get, text), np.int64, len(text))


class LanguageModel(nn.Layer):
    def __init__(self, characters, width):
        super().__init__()
        self.embedding = nn.Embedding(characters, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=0.1)
        self.head = nn.Linear(width, characters)

    def forward(self, ids, states=None):
        outputs, states = self.lstm(self.embedding(ids), states)
        return self.head(outputs), states


dpt.seed(1)
model = LanguageModel(len(alphabet), options.width)
clip = nn.ClipGradByGlobalNorm(1.0)
optimizer = dpt.optimizer.Adam(0.01, parameters=model.parameters(), grad_clip=clip)


@dpt.data_parallel
def train_step(windows):
    scores, _ = model(windows[:, :-1])
    loss = F.cross_entropy(scores, windows[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def write_one(carry, _):
    scores, states = model(*carry)
    chosen = dpt.multinomial(F.softmax(scores[:, 0] / TEMPERATURE))
    return (chosen, states), chosen[0, 0]


for step in range(1, options.steps + 1):
    starts = dpt.randint(0, len(ids) - LENGTH, [BATCH_SIZE, 1]).numpy()
    loss = train_step(ids[starts + np.arange(LENGTH + 1)])
    if is_main and (step % 100 == 0 or step == options.steps):
        print(f"step {step}: loss {float(loss):.4f}", flush=True)

if is_main:
    model.eval()
    with dpt.no_grad():
        _, states = model(ids[None, : LENGTH - 1])
        first = ids[None, LENGTH - 1 : LENGTH], states
        _, written = dpt.scan(write_one, first, length=options.sample_length)
    print(text[:LENGTH] + "".join(alphabet[i] for i in written.tolist()))
