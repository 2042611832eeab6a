"""Tunes a pretrained text encoder to classify the texts of a table. Run it again to resume:

python examples/finetune_text.py --data reviews.csv
dpt-launch -n 2 examples/finetune_text.py --data reviews.tsv --model FacebookAI/roberta-base
"""

import argparse

import finetuning
import numpy as np
import tables

import dpt
from dpt.nn import functional as F

HELD_OUT = 0.2

parser = finetuning.parser_for(
    "Tune a text encoder to classify texts.",
    model="sentence-transformers/all-MiniLM-L6-v2",
    data="a CSV or TSV file of texts and labels",
    epochs=3,
    batch_size=16,
    learning_rate=5e-5,
    max_length=128,
)
table = parser.add_argument_group("the table (by default, these are worked out)")
table.add_argument("--text-column", help="its name, or its number from 1")
table.add_argument("--label-column", help="likewise")
table.add_argument("--header", action=argparse.BooleanOptionalAction)
table.add_argument("--separator")
table.add_argument("--encoding")
options = finetuning.options_of(parser)

dpt.seed(1)
with finetuning.reporting_bad_input():
    contents = finetuning.read_text(options.data, options.encoding)
    layout = options.separator, options.header, options.text_column, options.label_column
    rows, note = tables.labelled_texts(contents, *layout)
    names = sorted({name for _, name in rows})
    model = dpt.models.from_pretrained(
        options.model, task="text-classification", id2label=dict(enumerate(names))
    )
    positions = model.config.get("max_position_embeddings", 512) - 2  # RoBERTa reserves two
    widest = min(options.max_length, positions)
    tokenizer = finetuning.tokenizer_of(options.model, widest)
finetuning.say(f"Data: {note}")
padding_id = model.config.get("pad_token_id") or 0


def padded(samples):
    """To the batch's longest text."""
    lengths = np.array([len(tokens) for tokens, _ in samples])
    width = int(lengths.max())
    ids = np.array([tokens + [padding_id] * (width - len(tokens)) for tokens, _ in samples])
    return ids, np.arange(width) < lengths[:, None], np.array([label for _, label in samples])


samples = [(tokenizer.encode(text).ids, names.index(name)) for text, name in rows]
held_out = max(1, round(HELD_OUT * len(samples)))
train_set, test_set = dpt.io.random_split(samples, [len(samples) - held_out, held_out])
batches = {"batch_size": options.batch_size, "collate_fn": padded}
train_loader = dpt.io.DataLoader(train_set, shuffle=True, **batches)
test_loader = dpt.io.DataLoader(test_set, **batches)
schedule = finetuning.warm_up_and_decay(options.learning_rate, options.epochs * len(train_loader))
clip = dpt.nn.ClipGradByGlobalNorm(1.0)
optimizer = dpt.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clip)


@dpt.data_parallel
def train_step(ids, mask, labels):
    loss = F.cross_entropy(model(ids, attention_mask=mask), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


@dpt.data_parallel
def count_correct(ids, mask, labels):
    return (model(ids, attention_mask=mask).argmax(axis=1) == labels).sum()


steps, loaders = (train_step, count_correct), (train_loader, test_loader)
finetuning.tune_classifier(options, rows, "rows", model, optimizer, schedule, steps, loaders)
