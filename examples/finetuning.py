"""What the three finetune_ examples share: options, a model's files, resuming and epochs."""

import argparse
import contextlib
import hashlib
import json
import sys
from pathlib import Path

import dpt

is_main = dpt.distributed.get_rank() == 0


def say(text):
    if is_main:
        print(text, flush=True)


def parser_for(description, model, data, **numbers):
    """`numbers` has the defaults of the options that are positive numbers."""
    sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may lack the data's characters
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, metavar="PATH", help=data)
    parser.add_argument("--model", default=model, help="a folder or a name (default: %(default)s)")
    parser.add_argument(
        "--output", type=Path, help="a folder (default: tuned- and the data's name)"
    )
    for name, default in numbers.items():
        flag, kind = f"--{name.replace('_', '-')}", positive(type(default))
        parser.add_argument(flag, type=kind, default=default, help="default: %(default)s")
    return parser


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
        return kind(text)

    return number


def options_of(parser):
    options = parser.parse_args()
    options.output = options.output or Path(f"tuned-{options.data.resolve().stem}")
    if options.output.resolve() == Path(options.model).resolve():
        parser.error("--output would overwrite --model, so name another folder")
    return options


@contextlib.contextmanager
def reporting_bad_input():
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"error: {error}")


def read_text(path, encoding):
    """Line breaks are left as they are."""
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        return data.decode(encoding or ("utf-16" if is_utf16 else "utf-8")).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path}: {error}. Name the file's encoding with --encoding.") from None


def model_file(model, name):
    """The contents of a JSON file that comes with the model."""
    path = Path(model, name).expanduser()
    if not path.parent.is_dir():
        import huggingface_hub

        path = Path(huggingface_hub.hf_hub_download(model, name))
    return json.loads(path.read_bytes())


def tokenizer_of(model, most_tokens=None):
    """It never pads. The options go in as JSON, which `tokenizers` 0.x and 1.x read alike."""
    import tokenizers

    cut = {"max_length": most_tokens, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    changes = {"padding": None, "truncation": cut if most_tokens else None}
    found = tokenizers.Tokenizer.from_str(json.dumps(model_file(model, "tokenizer.json") | changes))
    return found.compile() if hasattr(found, "compile") else found


def warm_up_and_decay(rate, steps):
    def factor(step):
        return max(0, min((step + 1) / (0.1 * steps), 1 - step / steps))

    return dpt.optimizer.lr.LambdaDecay(rate, factor)


def resumed(options, data, unit, **parts):
    """A checkpointer for `parts`, and a dict that counts the `unit`s that are done."""
    folder, run = options.output / "checkpoints", repr((options.model, data)).encode()
    progress = {unit: 0, "run": (digest := hashlib.sha256(run).hexdigest())}
    checkpointer = dpt.Checkpointer(folder, keep=2, progress=progress, **parts)
    advice = "Name another folder with --output."
    try:
        is_restored = checkpointer.restore()
    except ValueError as error:
        sys.exit(f"error: {error} {advice}")
    if progress["run"] != digest:
        sys.exit(f"error: {folder} is of a run with another model or other data. {advice}")
    if is_restored:
        say(f"Resuming after {unit} {progress[unit]}")
    return checkpointer, progress


def tune_classifier(options, data, noun, model, optimizer, schedule, steps, loaders):
    """Train for the epochs that are left, printing the held-out accuracy, and save the model."""
    (train_step, count_correct), (train_loader, test_loader) = steps, loaders
    checkpointer, progress = resumed(
        options, data, "epoch", model=model.train(), optimizer=optimizer, loader=train_loader
    )
    held_out = len(test_loader.dataset)
    for epoch in range(progress["epoch"] + 1, options.epochs + 1):
        model.train()
        for batch in (bar := dpt.Progress(train_loader, f"epoch {epoch}")):
            bar.note(loss=train_step(*batch))
            schedule.step()
        model.eval()
        accuracy = sum(int(count_correct(*batch)) for batch in test_loader) / held_out
        progress["epoch"] = epoch
        checkpointer.save()
        say(f"epoch {epoch}: accuracy {accuracy:.2%} on {held_out:,} held-out {noun}")
    if is_main:
        model.save_pretrained(options.output)
        print(f"Saved in {options.output}")
