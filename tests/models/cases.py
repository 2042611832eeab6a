"""Tiny models of each family, their inputs, and weights that follow from their names.

record.py runs them in `transformers`, `timm` and `peft`, and so imports nothing of dpt from here.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

RECORDED = Path(__file__).with_name("recorded.json")
RATE, STEPS = 0.01, 3

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
ENCODER = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 12, **NO_DROPOUT}
BERT = {**ENCODER, "vocab_size": 11, "max_position_embeddings": 9, "num_labels": 3}
DISTILBERT = {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "vocab_size": 11}
DISTILBERT |= {"max_position_embeddings": 9, "num_labels": 3}
DISTILBERT |= dict.fromkeys(
    ["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], 0
)
GPT2 = {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 11, "n_positions": 40}
GPT2 |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 2, "eos_token_id": 2}
LLAMA = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 11}
LLAMA |= {"num_key_value_heads": 2, "intermediate_size": 12, "pad_token_id": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 50.0}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 3}
VIT = {**ENCODER, "image_size": 32, "patch_size": 16, "num_labels": 3}

# The class in `transformers`, or timm's architecture; and the config.
TINY = {
    "bert": ("BertModel", BERT),
    "bert-text": ("BertForSequenceClassification", BERT | {"hidden_act": "gelu_new"}),
    "bert-tokens": ("BertForTokenClassification", BERT),
    "bert-answers": ("BertForQuestionAnswering", BERT | {"num_labels": 2}),
    "bert-masks": ("BertForMaskedLM", BERT),
    "bert-untied": ("BertForMaskedLM", BERT | {"tie_word_embeddings": False}),
    "roberta-text": ("RobertaForSequenceClassification", BERT),
    "roberta-masks": ("RobertaForMaskedLM", BERT | {"hidden_act": "relu"}),
    "xlm-roberta-tokens": ("XLMRobertaForTokenClassification", BERT),
    "distilbert-text": ("DistilBertForSequenceClassification", DISTILBERT),
    "distilbert-masks": ("DistilBertForMaskedLM", DISTILBERT),
    "distilbert-untied": ("DistilBertForMaskedLM", DISTILBERT | {"tie_word_embeddings": False}),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "gpt2-untied": ("GPT2LMHeadModel", GPT2 | {"tie_word_embeddings": False, "n_inner": 6}),
    "gpt2-text": ("GPT2ForSequenceClassification", GPT2 | {"pad_token_id": 1, "num_labels": 3}),
    "llama": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "llama3": ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3, "head_dim": 8}),
    "llama-features": (
        "LlamaModel",
        LLAMA
        | {"attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    ),
    "resnet": ("ResNetForImageClassification", RESNET),
    "resnet-basic": (
        "ResNetForImageClassification",
        RESNET | {"layer_type": "basic", "downsample_in_first_stage": True},
    ),
    "resnet-features": (
        "ResNetModel",
        RESNET | {"downsample_in_bottleneck": True, "hidden_act": "silu"},
    ),
    "timm": ("resnet18", {"num_classes": 3}),
    "vit": ("ViTForImageClassification", VIT),
    "vit-features": ("ViTModel", VIT | {"qkv_bias": False}),
}
# The options of `peft.LoraConfig`.
ADAPTERS = {
    "bert-text": {"target_modules": ["query", "value"], "modules_to_save": ["classifier"]},
    "gpt2": {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_rslora": True},
    "llama": {"target_modules": "all-linear"},
    "vit": {"target_modules": "all-linear"},
}
PUBLIC = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "timm/resnet18.a1_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
]
# The options of `generate`, which is recorded for each prompt by itself.
GREEDY = {
    "plain": {"max_new_tokens": 12, "eos_token_id": None},
    "penalized": {"max_new_tokens": 12, "eos_token_id": None, "repetition_penalty": 3.0},
    "ending": {"eos_token_id": [6, 9], "repetition_penalty": 3.0},
    "defaults": {},
}
SAMPLING = [
    {"temperature": 2.0},
    {"top_k": 3},
    {"top_p": 0.6, "temperature": 1.5},
    {"top_k": 5, "top_p": 0.8, "temperature": 3.0, "repetition_penalty": 2.0},
]
TINY_WRITERS = ["gpt2-untied", "llama3"]
PUBLIC_WRITERS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def prompts_of(name):
    if name in PUBLIC:
        return [[464, 3139, 286, 4881, 318], [504, 1532, 970, 288, 835, 253, 1123, 314], [1318]]
    long = np.random.default_rng(2).integers(3, 11, 250 if "llama" in name else 17).tolist()
    return [[3, 7, 0, 9, 4, 4, 8], [5, 3], [8], long]


def is_of_images(name):
    return any(word in name for word in ("resnet", "timm", "vit"))


def inputs_of(name, size=32):
    """A batch of three, in which texts are padded with the id 1."""
    if is_of_images(name):
        images = np.random.default_rng(0).normal(size=(3, 3, size, size))
        return {"pixel_values": images.astype("float32")}
    ids = np.array([[2, 7, 0, 9, 4], [2, 5, 3, 1, 1], [8, 1, 1, 1, 1]])
    return {"input_ids": ids, "attention_mask": (ids != 1).astype("int64")}


def weighting(shape):
    """What a result is multiplied by to make a loss."""
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def sample(result):
    """Up to 48 of the elements, spread over all."""
    flat = np.ravel(result)
    return flat[np.linspace(0, flat.size - 1, min(flat.size, 48)).astype(int)]


def weight(key, shape):
    if key.endswith("num_batches_tracked"):
        return np.zeros(shape, "int64")
    noise = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape, "float32")
    if len(shape) == 1:
        return 0.2 * noise if key.endswith(("bias", "mean")) else 1 + np.abs(0.2 * noise)
    return noise * np.float32(np.prod(shape[1:]) ** -0.5)


def write(folder, config, arrays, names=("config.json", "model.safetensors")):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / names[0]).write_text(json.dumps(config))
    safetensors.numpy.save_file(arrays, folder / names[1], {"format": "pt"})
    return folder


def weights_of(shapes):
    return {key: weight(key, shape) for key, shape in shapes.items()}
