"""Mutates saved models at random: `python -m tests.inference.mutations FOLDER SEED COUNT`.

Changed bytes must be refused or change nothing. A changed structure, with its checksums repaired,
must be refused or run.
"""

import copy
import json
import random
import resource
import sys
from collections import Counter
from pathlib import Path

import safetensors.numpy

import dpt
from dpt.inference import Config, ModelError, create_predictor
from dpt.inference.layers import saved_layer
from dpt.ir.op import REGISTRY
from dpt.ops.checks import DataError
from dpt.static.models import files, format
from tests.inference.models import MODELS, assert_match

ODDITIES = [
    *(None, True, -1, 0, 1, 2, 1.5, 2**31, 2**62, 2**64, -(2**63), "", "{0}", [], {}, [[]], [0, 0]),
    *({"size": "unknown"}, {"dtype": "int8"}, {"float": "nan"}, {"array": "missing"}),
    {"function": "//", "of": [{"size": "ids.0"}, 0]},
    {"function": "*", "of": [{"size": "text.tokens"}, 2**40]},
]


def write_sealed(prefix, document, weights):
    paths = files.Paths.of(prefix)
    paths.program.parent.mkdir(exist_ok=True)
    paths.program.write_text(json.dumps(files.sealed(format.Saved(document, weights))))
    safetensors.numpy.save_file(weights, paths.weights)


def places(item):
    """Each (container, key) in a JSON value."""
    for key in item if isinstance(item, dict) else range(len(item)):
        yield item, key
        if isinstance(item[key], dict | list):
            yield from places(item[key])


def mutate_structure(document, rng):
    operation = rng.choice(document["operations"])
    target = rng.choice([document, operation, operation["attributes"], operation["inputs"]])
    container, key = rng.choice(list(places(target)) or [(operation, "op")])
    old, choice = container[key], rng.random()
    if choice < 0.1:
        del container[key]
    elif choice < 0.3:
        container[key] = rng.choice(ODDITIES)
    elif type(old) is int:
        container[key] = old + rng.choice([-3, -2, -1, 1, 2, 100])
    elif key in ("op", "dtype"):
        container[key] = rng.choice(sorted(REGISTRY) if key == "op" else format.DTYPES)
    else:
        alike = [x[k] for x, k in places(document) if type(x[k]) is type(old)]
        container[key] = copy.deepcopy(rng.choice(alike))


def mutate_bytes(path, rng):
    content = bytearray(path.read_bytes())
    at = rng.randrange(len(content))
    content[at : at + rng.choice([0, 1, 1, 8, len(content)])] = rng.randbytes(rng.choice([0, 1, 1]))
    path.write_bytes(content)


def run(prefix, inputs):
    config = Config(prefix)
    config.set_memory_limit(2**26)
    return create_predictor(config).run(inputs)


def main(folder, seed, count):
    rng, counts, prefix = random.Random(seed), Counter(), folder / "model"
    for model in MODELS:
        dpt.seed(0)
        document, weights = saved_layer(model(), model.spec)
        text, inputs = json.dumps(document), model.inputs(3)
        write_sealed(prefix, document, weights)
        expected = run(prefix, inputs)
        for trial in range(count // len(MODELS)):
            document, by_bytes = json.loads(text), trial % 4 == 0
            if not by_bytes:
                mutate_structure(document, rng)
            write_sealed(prefix, document, weights)
            if by_bytes:
                mutate_bytes(rng.choice(files.Paths.of(prefix)), rng)
            try:
                outputs = run(prefix, inputs)
            except (ValueError, TypeError) as error:
                # A model that loads may no longer fit its inputs, or pass its own checks.
                is_sound = isinstance(error, DataError) or "input" in str(error).lower()
                is_sound |= str(error).startswith("The feeds do not fit")
                assert isinstance(error, ModelError) or (is_sound and not by_bytes)
                assert len(str(error)) < 1000
                counts["refused"] += 1
            else:
                counts["ran"] += 1
                if by_bytes:
                    assert_match(outputs, expected, tolerance=0)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20  # KiB
    print(json.dumps(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
