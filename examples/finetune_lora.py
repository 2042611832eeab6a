"""Tunes a language model on a text file with LoRA, and then lets it write. Run it again to resume:

python examples/finetune_lora.py --data book.txt
dpt-launch -n 2 examples/finetune_lora.py --data book.txt --model distilbert/distilgpt2
"""

import finetuning
import numpy as np

import dpt
from dpt.nn import functional as F

PROMPT_TOKENS, TEMPERATURE = 8, 0.8

parser = finetuning.parser_for(
    "Tune a language model with LoRA, and sample from it.",
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    data="any text",
    steps=100,
    save_every=20,
    batch_size=4,
    context=64,
    rank=8,
    learning_rate=1e-3,
    sample_length=80,
)
parser.add_argument("--prompt", help="what the sample starts with (default: as the text does)")
parser.add_argument("--encoding", help="of the file (default: UTF-8)")
options = finetuning.options_of(parser)

dpt.seed(1)
with finetuning.reporting_bad_input():
    text = finetuning.read_text(options.data, options.encoding).replace("\r\n", "\n")
    model = dpt.models.from_pretrained(options.model, task="text-generation")
    tokenizer = finetuning.tokenizer_of(options.model)
    ids = np.array(tokenizer.encode(text).ids)
    if len(ids) <= options.context:
        raise ValueError(f"{options.data} has {len(ids)} tokens, but --context needs more.")
    # An ASCII locale leaves the other bytes of an argument undecoded.
    given = (options.prompt or "").encode(errors="surrogateescape").decode(errors="replace")
    prompt = tokenizer.encode(given).ids if given.strip() else ids[:PROMPT_TOKENS]
    positions = model.config.get("n_positions", float("inf"))
    if max(options.context, len(prompt) + options.sample_length) > positions:
        raise ValueError(
            f"The model has {positions} positions. Lower --context or --sample-length."
        )

dpt.models.add_lora(model.train(), options.rank, alpha=2 * options.rank)
adapters = {name: weight for name, weight in model.named_parameters() if weight.trainable}
schedule = finetuning.warm_up_and_decay(options.learning_rate, options.steps)
clip = dpt.nn.ClipGradByGlobalNorm(1.0)
optimizer = dpt.optimizer.AdamW(schedule, parameters=list(adapters.values()), grad_clip=clip)


@dpt.data_parallel
def train_step(windows):
    loss = F.cross_entropy(model(windows[:, :-1]), windows[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


checkpointer, progress = finetuning.resumed(
    options, text, "step", adapters=adapters, optimizer=optimizer
)
for step in range(progress["step"] + 1, options.steps + 1):
    starts = dpt.randint(0, len(ids) - options.context, [options.batch_size, 1]).numpy()
    loss = train_step(ids[starts + np.arange(options.context + 1)])
    schedule.step()
    progress["step"] = step
    if step % options.save_every == 0 or step == options.steps:
        checkpointer.save()
        finetuning.say(f"step {step}: loss {float(loss):.4f}")
    checkpointer.save_if_signalled()

if finetuning.is_main:
    dpt.models.save_lora(model, options.output)
    print(f"Saved the adapters in {options.output}")
    (written,) = model.generate(
        [prompt], max_new_tokens=options.sample_length, do_sample=True, temperature=TEMPERATURE
    ).tolist()
    print(tokenizer.decode(written))
