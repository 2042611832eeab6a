"""Writes recorded.json. Run it in an environment with torch, transformers, timm and peft."""

import json
import tempfile
from pathlib import Path

import cases
import peft
import safetensors.numpy
import timm
import torch
import transformers

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def result_of(model, inputs):
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    if not hasattr(model, "config"):
        return model(tensors["pixel_values"])
    outputs = model(**tensors)
    return torch.stack([outputs[0], outputs[1]], -1) if "start_logits" in outputs else outputs[0]


def shapes_in(path):
    return {key: list(x.shape) for key, x in safetensors.numpy.load_file(path).items()}


def described(model, inputs):
    with torch.no_grad():
        result = result_of(model.eval(), inputs).numpy()
    values = [float(f"{x:.7g}") for x in cases.sample(result)]
    return {"shape": result.shape, "values": values, "largest": float(abs(result).max())}


def losses_of(model, inputs):
    optimizer, losses = torch.optim.SGD(model.train().parameters(), cases.RATE), []
    for _ in range(cases.STEPS):
        result = result_of(model, inputs)
        loss = (result * torch.tensor(cases.weighting(result.shape))).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def tiny(name, folder):
    kind, options = cases.TINY[name]
    if name == "timm":
        config, model = {"architecture": kind, **options}, timm.create_model(kind, **options)
        shapes = {key: list(x.shape) for key, x in model.state_dict().items()}
        model.load_state_dict({k: torch.tensor(x) for k, x in cases.weights_of(shapes).items()})
        return model, config, shapes
    kind = getattr(transformers, kind)
    kind(kind.config_class(**options)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    shapes = shapes_in(folder / "model.safetensors")
    return (
        kind.from_pretrained(cases.write(folder, config, cases.weights_of(shapes))),
        config,
        shapes,
    )


def record_tiny(name, folder):
    model, config, shapes = tiny(name, folder)
    inputs = cases.inputs_of(name)
    found = {"config": config, "shapes": shapes, "result": described(model, inputs)}
    return found | {"losses": losses_of(model, inputs)}


def record_adapter(name, folder):
    options = peft.LoraConfig(r=2, lora_alpha=3, **cases.ADAPTERS[name])
    peft.get_peft_model(tiny(name, folder)[0], options).save_pretrained(saved := folder / "lora")
    config = json.loads((saved / ADAPTER_FILES[0]).read_text()) | {"base_model_name_or_path": None}
    shapes = shapes_in(saved / ADAPTER_FILES[1])
    cases.write(saved, config, cases.weights_of(shapes), ADAPTER_FILES)
    model = peft.PeftModel.from_pretrained(tiny(name, folder)[0], saved)
    return {"config": config, "shapes": shapes, "result": described(model, cases.inputs_of(name))}


def load_public(name):
    if name.startswith("timm/"):
        return timm.create_model(f"hf-hub:{name}", pretrained=True)
    (kind,) = transformers.AutoConfig.from_pretrained(name).architectures
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def record_writing(model, name):
    """The greedy continuations of each prompt, and the chances of the first one's next token."""
    prompts = [torch.tensor([prompt]) for prompt in cases.prompts_of(name)]
    found = {
        case: [model.generate(x, **options)[0, x.shape[1] :].tolist() for x in prompts]
        for case, options in cases.GREEDY.items()
    }
    shown = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    drawn = [model.generate(prompts[0], do_sample=True, **shown, **x) for x in cases.SAMPLING]
    chances = [x.scores[0][0].softmax(0).double().round(decimals=5).tolist() for x in drawn]
    return found if name in cases.PUBLIC else found | {"chances": chances}


def main():
    with tempfile.TemporaryDirectory() as root:
        lines = {name: record_tiny(name, Path(root, name)) for name in cases.TINY}
        lines |= {f"{name} lora": record_adapter(name, Path(root, name)) for name in cases.ADAPTERS}
        for name in cases.TINY_WRITERS + cases.PUBLIC_WRITERS:
            model = load_public(name) if name in cases.PUBLIC else tiny(name, Path(root, name))[0]
            lines[f"{name} writing"] = record_writing(model, name)
    for name in cases.PUBLIC:
        lines[name] = {"result": described(load_public(name), cases.inputs_of(name, 224))}
    text = ",\n".join(f"{json.dumps(name)}: {json.dumps(line)}" for name, line in lines.items())
    cases.RECORDED.write_text(f"{{\n{text}\n}}\n")


if __name__ == "__main__":
    main()
