"""Fetches SmolLM2-135M-Instruct, and writes it as GGUF with transformers' log-probabilities."""

import json
import sys
from pathlib import Path

import gguf
import torch
import transformers
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A rollout worker takes the trainer's newest weights, and goes on writing with them."


def write_gguf(model: transformers.PreTrainedModel, path: Path) -> None:
    """The matrices are bf16, as in the checkpoint. Prompts are ids, so it has no tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    head_dim = config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, theirs = parameter.detach(), names.get_name(name, try_suffixes=[".weight"])
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where transformers rotates a head's two halves.
            weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight.numpy())
        else:
            data = weight.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(theirs, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(case: Path) -> None:
    """The case comes last, so that an interrupted run is redone."""
    case.parent.mkdir(parents=True, exist_ok=True)
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    write_gguf(model, case.with_name("model.gguf"))
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    paths = {"folder": folder, "gguf": str(case.with_name("model.gguf"))}
    text = {"ids": ids, "logprobs": logprobs.tolist(), "vocabulary": model.config.vocab_size}
    case.write_text(json.dumps(paths | text))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
