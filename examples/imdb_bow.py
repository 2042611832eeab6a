"""Trains a bag-of-words net on film reviews, as a static program. These print the same results:

python examples/imdb_bow.py --data aclImdb_v1.tar.gz
dpt-launch -n 2 examples/imdb_bow.py --data aclImdb_v1.tar.gz
CPU_NUM=2 python examples/imdb_bow.py --data aclImdb_v1.tar.gz
"""

import argparse
import sys

import dpt
from dpt import static
from dpt.dataset import imdb
from dpt.nn import functional as F

LEARNING_RATE = 0.003
DECAY = 0.001

parser = argparse.ArgumentParser(description="Train a bag-of-words net on film reviews.")
parser.add_argument(
    "--data", metavar="PATH", help="an aclImdb archive or folder (default: download 84 MB)"
)
parser.add_argument("--epochs", type=int, default=4, help="default: %(default)s")
options = parser.parse_args()
if options.epochs < 1:
    parser.error("--epochs must be at least 1")
is_main = dpt.distributed.get_rank() == 0

try:
    word_dict = imdb.word_dict(options.data, download=options.data is None, cutoff=5)
    train_set, test_set = imdb.train(word_dict, options.data), imdb.test(word_dict, options.data)
except (OSError, ValueError) as error:
    sys.exit(f"error: {error}")
if is_main:
    sizes = f"{len(train_set):,} reviews to train and {len(test_set):,} to test"
    print(f"Data: {sizes}, {len(word_dict):,} words")

dpt.seed(1)
dpt.enable_static()
words = static.data("words", [-1, 1], "int64", lod_level=1)
label = static.data("label", [-1, 1], "int64")
vectors = static.nn.embedding(words, [len(word_dict), 128], is_sparse=True)
hidden = dpt.tanh(static.nn.sequence_pool(vectors, "sum"))
hidden = static.nn.fc(hidden, 128, activation="tanh")
hidden = static.nn.fc(hidden, 96, activation="tanh")
prediction = static.nn.fc(hidden, 2, activation="softmax")
loss = F.cross_entropy(prediction, label, use_softmax=False)
correct = (prediction.argmax(axis=1, keepdim=True) == label).sum()

main = static.default_main_program()
test_program = static.CompiledProgram(main.clone(for_test=True))
# Each weight loses a share of the value that it had before the update.
decays = [(weight, weight * DECAY) for weight in main.all_parameters()]
dpt.optimizer.Adagrad(LEARNING_RATE).minimize(loss)
for weight, decay in decays:
    dpt.assign(weight - decay, output=weight)
train_program = static.CompiledProgram(main).with_data_parallel(loss_name=loss.name)

executor = static.Executor()
executor.run(static.default_startup_program())
feeder = dpt.io.DataFeeder([words, label])
train_loader = dpt.io.DataLoader(train_set, batch_size=32, shuffle=True, collate_fn=feeder.feed)
test_loader = dpt.io.DataLoader(test_set, batch_size=500, collate_fn=feeder.feed)

for epoch in range(1, options.epochs + 1):
    total = 0.0
    for feed in (batches := dpt.Progress(train_loader, f"epoch {epoch}")):
        (batch_loss,) = executor.run(train_program, feed, [loss])
        batches.note(loss=batch_loss)
        total += float(batch_loss) * len(feed["label"])
    hits = sum(int(executor.run(test_program, feed, [correct])[0]) for feed in test_loader)
    if is_main:
        accuracy = hits / len(test_set)
        print(f"epoch {epoch}: loss {total / len(train_set):.4f}, test accuracy {accuracy:.2%}")
