"""Loads a language model and generates with it, beside `transformers` on the same cores.

    python benchmarks/pretrained.py [--peers PYTHON] [--model NAME] [--batch 1]

Each round has a fresh process for each system, and the table has the medians. An untimed round
fills the caches of files and of kernels. Loading is `from_pretrained`, after the library's import.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import numpy as np

COLUMNS = ("Load", "First call", "A later call", "Of that, the prompt", "A token")


def dpt_model(name, dtype):
    import dpt

    load = dpt.models.from_pretrained
    return lambda: load(name), dpt.to_tensor


def transformers_model(name, dtype):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    return lambda: kind.from_pretrained(name, dtype=getattr(torch, dtype)), torch.tensor


def measure(options: argparse.Namespace) -> None:
    system, dtype = options.here
    load, tensor = {"dpt": dpt_model, "transformers": transformers_model}[system](
        options.model, dtype
    )
    clock = time.process_time if options.cpu_time else time.perf_counter
    ids = np.random.default_rng(0).integers(100, 5000, (options.batch, options.prompt))
    inputs = {"input_ids": tensor(ids), "attention_mask": tensor(np.ones_like(ids))}
    readings = [clock()]
    model = load()
    readings.append(clock())
    for count in (options.tokens, options.tokens, 1):
        text = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
        readings.append(clock())
        assert text.shape[1] == options.prompt + count
    *times, later, prompt = np.diff(readings)
    print(json.dumps([*times, later, prompt, (later - prompt) / (options.tokens - 1)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has transformers")
    for name, default in {"batch": 1, "prompt": 32, "tokens": 64, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--here", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        measure(options)
        return
    systems = {("dpt", "float32"): sys.executable}
    for dtype in ("float32", "bfloat16", "float16") if options.peers else ():
        systems["transformers", dtype] = options.peers

    def run(system: tuple[str, str], *changes: str) -> list[float]:
        command = [systems[system], __file__, *sys.argv[1:], *changes, "--here", *system]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    run(("dpt", "float32"), "--tokens", "2")
    rounds = [[run(system) for system in systems] for _ in range(options.rounds)]
    print(f"| System | {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * len(COLUMNS)}")
    for system, *runs in zip(systems, *rounds, strict=True):
        cells = [f"{statistics.median(x) * 1000:,.0f} ms" for x in zip(*runs, strict=True)]
        print(f"| {', '.join(system)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
