"""Writes SmolLM2 for llama.cpp, in fp32: WEIGHTS.npz CONFIG.json TOKENIZER.json OUTPUT.gguf."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

weights, output = np.load(sys.argv[1]), sys.argv[4]
config, tokenizer = (json.loads(Path(path).read_text()) for path in sys.argv[2:4])
head_size = config["hidden_size"] // config["num_attention_heads"]

writer = gguf.GGUFWriter(output, "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(ids, key=ids.get))
writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, weight in weights.items():
    if "q_proj" in name or "k_proj" in name:
        # llama.cpp rotates neighbours, where these weights pair the two halves of a head.
        halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
        weight = halves.swapaxes(1, 2).reshape(weight.shape)
    writer.add_tensor(names.get_name(f"model.{name}", try_suffixes=[".weight"]), weight)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
