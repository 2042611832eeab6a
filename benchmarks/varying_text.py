"""Times the fine-tuning of MiniLM on texts of varying length, beside PyTorch, on the same cores.

    python benchmarks/varying_text.py imdb_labelled.txt --peers .venv-peers/bin/python

Each line of the file is a text, a tab and a label of 0 or 1. Batches are drawn at random, and
padded to their longest text. A turn is one pass over those batches, so all systems do equal work.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from compare import measure, report, start_dpt, start_peers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from collectives.cores import usable_cores

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 512


def random_batches(file: Path, count: int, rows: int) -> dict[str, np.ndarray]:
    """Ids, [batches, rows, tokens], with zeros for padding; and labels."""
    lines = file.read_text(encoding="utf-8").strip().split("\n")
    if count * rows > len(lines):
        sys.exit(f"{file} has {len(lines)} texts, too few for {count} batches of {rows}.")
    chosen = np.random.default_rng(0).permutation(len(lines))[: count * rows]
    texts, labels = zip(*(lines[i].rsplit("\t", 1) for i in chosen), strict=True)
    settings = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_bytes())
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0 on
    ids = np.zeros((len(texts), MOST_TOKENS), np.int64)
    for row, text in zip(ids, texts, strict=True):
        tokens = tokenizer.encode(text).ids[:MOST_TOKENS]
        row[: len(tokens)] = tokens
    return {"ids": ids.reshape(count, rows, -1), "labels": np.int64(labels).reshape(count, rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers", metavar="PYTHON", help="one with PyTorch and transformers")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    batches = random_batches(options.data, options.batches, options.batch_size)
    lengths = np.count_nonzero(batches["ids"], 2)
    padded = lengths.max(1).mean() * options.batch_size
    print(f"A batch has {lengths.sum(1).mean():.0f} tokens, or {padded:.0f} with its padding.")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(workload := f"{folder}/batches.npz", **batches)
        systems = start_dpt(workload, usable_cores())[:1]
        systems += start_peers(options.peers, workload, usable_cores())[:1] if options.peers else []
        try:
            measure(systems, options.rounds, steps=options.batches)
        finally:
            for system in systems:
                system.stop()
    report(options.data.name, systems)


if __name__ == "__main__":
    main()
