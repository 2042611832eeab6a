"""Trains a character-level GPT on a text file, and then lets it write. Run it again to resume:

python examples/gpt.py --data book.txt
dpt-launch -n 2 examples/gpt.py --data book.txt
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

CONTEXT, BATCH_SIZE, HEADS = 64, 32, 4
LEARNING_RATE, DROPOUT, TEMPERATURE, LIKELIEST = 0.003, 0.05, 0.8, 20

parser = argparse.ArgumentParser(description="Train a character-level GPT, and sample from it.")
parser.add_argument("--data", type=Path, required=True, metavar="FILE", help="any text")
parser.add_argument("--encoding", default="utf-8-sig", help="of the file (default: UTF-8)")
parser.add_argument("--checkpoints", metavar="FOLDER", help="default: gpt- and the file's name")
parser.add_argument("--prompt", help="what the sample starts with (default: as the text does)")
counts = {"steps": 2000, "save-every": 200, "blocks": 4, "width": 128, "sample-length": 300}
for name, default in counts.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
options = parser.parse_args()
if min(options.steps, options.save_every, options.blocks, options.width) < 1:
    parser.error("--steps, --save-every, --blocks and --width must be at least 1")
if options.width % HEADS:
    parser.error(f"--width must be a multiple of {HEADS}")
is_main = dpt.distributed.get_rank() == 0
sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may lack the text's characters

try:
    text = options.data.read_text(options.encoding)
except UnicodeError as error:
    sys.exit(f"error: {options.data}: {error}. Name the file's encoding with --encoding.")
except (OSError, LookupError) as error:
    sys.exit(f"error: {error}")
if len(text) <= CONTEXT:
    sys.exit(f"error: {options.data} has {len(text)} characters; it needs more than {CONTEXT}.")
alphabet = "".join(sorted(set(text)))
id_of = {character: i for i, character in enumerate(alphabet)}
ids = np.fromiter(map(id_of.get, text), np.int32, len(text))
# An ASCII locale leaves the other bytes of an argument undecoded.
prompt = (options.prompt or text[0]).encode(errors="surrogateescape").decode(errors="replace")
if unknown := set(prompt) - set(alphabet):
    sys.exit(f"error: the prompt has {sorted(unknown)}, which the text does not.")


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Flatten(2), nn.Linear(width, width), nn.Dropout(DROPOUT))
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.think = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down, nn.Dropout(DROPOUT))

    def forward(self, x):
        query, key, value = self.project(x).reshape([0, 0, 3, HEADS, -1]).unbind(2)
        x = x + self.mix(F.scaled_dot_product_attention(query, key, value, is_causal=True))
        return x + self.think(x)


class GPT(nn.Layer):
    def __init__(self, characters, width, blocks):
        super().__init__()
        self.characters, self.places = nn.Embedding(characters, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters))

    def forward(self, ids):
        return self.head(self.blocks(self.characters(ids) + self.places.weight[: ids.shape[1]]))


dpt.seed(1)
model = GPT(len(alphabet), options.width, options.blocks)
warm_up = max(options.steps // 20, 1)
decay = dpt.optimizer.lr.CosineAnnealingDecay(LEARNING_RATE, options.steps, LEARNING_RATE / 10)
schedule = dpt.optimizer.lr.LinearWarmup(decay, warm_up, LEARNING_RATE / 100, LEARNING_RATE)
clip = nn.ClipGradByGlobalNorm(1.0)
optimizer = dpt.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clip)


@dpt.data_parallel
def train_step(windows):
    loss = F.cross_entropy(model(windows[:, :-1]), windows[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


@dpt.no_grad()
def next_id(so_far):
    scores, choices = model(np.array([so_far[-CONTEXT:]]))[0, -1].topk(
        min(LIKELIEST, len(alphabet))
    )
    return int(choices[dpt.multinomial(F.softmax(scores / TEMPERATURE))])


folder = options.checkpoints or f"gpt-{options.data.stem}"
progress = {"step": 0, "alphabet": alphabet}
checkpointer = dpt.Checkpointer(folder, model=model, optimizer=optimizer, progress=progress)
try:
    if checkpointer.restore() and is_main:
        print(f"Resuming after step {progress['step']}")
except ValueError as error:
    sys.exit(f"error: {error} For another text or model, name another folder with --checkpoints.")
if progress["alphabet"] != alphabet:
    sys.exit(f"error: {folder} holds a model of another text. Name another with --checkpoints.")

for step in range(progress["step"] + 1, options.steps + 1):
    starts = dpt.randint(0, len(ids) - CONTEXT, [BATCH_SIZE, 1]).numpy()
    loss = train_step(ids[starts + np.arange(CONTEXT + 1)])
    schedule.step()
    progress["step"] = step
    if step % options.save_every == 0 or step == options.steps:
        checkpointer.save()
        if is_main:
            print(f"step {step}: loss {float(loss):.4f}", flush=True)
    checkpointer.save_if_signalled()

if is_main:
    model.eval()
    written = [id_of[character] for character in prompt]
    for _ in range(options.sample_length):
        written.append(next_id(written))
    print("".join(alphabet[i] for i in written))
