"""Writes a Llama-like checkpoint as ONNX and as GGUF: `decoder_files.py FOLDER`.

The folder holds config.json, model.safetensors and tokenizer.json, as that of
HuggingFaceTB/SmolLM2-135M-Instruct does. The graph has the form that onnxruntime-genai exports.
GGUF needs `pip install gguf`.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import safetensors
from onnx import TensorProto, helper, numpy_helper

MICROSOFT = "com.microsoft"
POSITIONS = 4096
Weights = dict[str, np.ndarray]


def read_weights(folder: Path) -> Weights:
    dtypes = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
    stored = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return {
        name: np.frombuffer(t["data"], dtypes[t["dtype"]]).reshape(t["shape"]).astype(np.float32)
        for name, t in stored
    }


class Decoder:
    def __init__(self, config: dict, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.head_width = config["hidden_size"] // config["num_attention_heads"]
        self.nodes, self.stored = [], []
        self.inputs = [
            helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"]),
            helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        ]
        logits = ["batch", "length", config["vocab_size"]]
        self.outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, logits)]

    def constant(self, name: str, array: np.ndarray) -> str:
        self.stored.append(numpy_helper.from_array(np.asarray(array, order="C"), name))
        return name

    def add(self, op_type: str, name: str, *inputs: str, more: tuple = (), **options) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [name, *more], name, **options))
        return name

    def linear(self, name: str, data: str, *parts: str) -> str:
        matrix = np.concatenate([self.weights[f"{part}.weight"] for part in parts or [name]])
        return self.add("MatMul", name, data, self.constant(f"{name}.matrix", matrix.T))

    def norm(self, name: str, data: str, skip: str | None) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        gain = self.constant(f"{name}.weight", self.weights[f"{name}.weight"])
        epsilon = self.config["rms_norm_eps"]
        if skip is None:
            return self.add("SimplifiedLayerNormalization", name, data, gain, epsilon=epsilon), data
        options = {"more": ("", "", f"{name}.sum"), "epsilon": epsilon, "domain": MICROSOFT}
        self.add("SkipSimplifiedLayerNormalization", name, data, skip, gain, **options)
        return name, f"{name}.sum"

    def positions(self) -> None:
        """What every layer's attention reads of the mask, and the rotations."""
        one = self.constant("one", np.array([1]))
        counts = self.add("ReduceSum", "counts", "attention_mask", one, keepdims=0)
        self.add("Cast", "lasts", self.add("Sub", "last", counts, one), to=TensorProto.INT32)
        shape = self.add("Shape", "mask_shape", "attention_mask")
        total = self.add("Gather", "total64", shape, self.constant("second", np.array(1)))
        self.add("Cast", "total32", total, to=TensorProto.INT32)
        rates = self.config["rope_theta"] ** -(np.arange(0, self.head_width, 2) / self.head_width)
        angles = np.outer(np.arange(POSITIONS), rates)
        self.constant("cos_cache", np.cos(angles).astype(np.float32))
        self.constant("sin_cache", np.sin(angles).astype(np.float32))

    def attention(self, layer: int, data: str) -> str:
        name, groups = f"model.layers.{layer}.self_attn", self.config["num_key_value_heads"]
        pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        presents = [f"present.{layer}.{part}" for part in ("key", "value")]
        for ends, names, size in (self.inputs, pasts, "past"), (self.outputs, presents, "total"):
            shape = ["batch", groups, size, self.head_width]
            ends += [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in names]
        packed = self.linear(f"{name}.qkv_proj", data, *(f"{name}.{p}_proj" for p in "qkv"))
        attended = self.add(
            "GroupQueryAttention",
            name,
            *(packed, "", "", *pasts, "lasts", "total32", "cos_cache", "sin_cache"),
            more=presents,
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=groups,
            do_rotary=1,
            domain=MICROSOFT,
        )
        return self.linear(f"{name}.o_proj", attended)

    def feed_forward(self, layer: int, data: str) -> str:
        name = f"model.layers.{layer}.mlp"
        gate, up = (self.linear(f"{name}.{part}_proj", data) for part in ("gate", "up"))
        silu = self.add("Mul", f"{name}.silu", gate, self.add("Sigmoid", f"{name}.sigmoid", gate))
        return self.linear(f"{name}.down_proj", self.add("Mul", f"{name}.gated", silu, up))

    def model(self, layers: int) -> onnx.ModelProto:
        self.positions()
        table = self.constant("embedding", self.weights["model.embed_tokens.weight"])
        stream, update = self.add("Gather", "embedded", table, "input_ids"), None
        for layer in range(layers):
            name = f"model.layers.{layer}"
            data, stream = self.norm(f"{name}.input_layernorm", stream, update)
            update = self.attention(layer, data)
            data, stream = self.norm(f"{name}.post_attention_layernorm", stream, update)
            update = self.feed_forward(layer, data)
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        self.linear("logits", self.norm("model.norm", stream, update)[0], head)
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.stored)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def in_four_bits(model: onnx.ModelProto) -> onnx.ModelProto:
    """By ONNX Runtime's own quantizer, as published models are."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    return quantizer.model.model


def write_gguf(folder: Path, config: dict, weights: Weights) -> None:
    """In float32, for llama-quantize."""
    import gguf

    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(groups)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in weights.items():
        # llama.cpp rotates neighbours, and not the halves of a head.
        if count := {"q_proj": heads, "k_proj": groups}.get(name.split(".")[-2]):
            halves = array.reshape(count, 2, -1, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="keep only so many, in files named for that")
    parser.add_argument("--words", type=int, help="keep only so many of the vocabulary")
    parser.add_argument("--gguf", action="store_true", help="write model.gguf, and no ONNX")
    options = parser.parse_args()
    config = json.loads((options.folder / "config.json").read_text())
    weights = read_weights(options.folder)
    if options.gguf:
        write_gguf(options.folder, config, weights)
        return
    if options.words:
        config["vocab_size"] = options.words
        for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            weights[name] = weights[name][: options.words]
    model = Decoder(config, weights).model(options.layers or config["num_hidden_layers"])
    stem = f"layers{options.layers}" if options.layers else "model"
    stem += f"_words{options.words}" if options.words else ""
    onnx.save(model, options.folder / f"{stem}.onnx")
    onnx.save(in_four_bits(model), options.folder / f"{stem}_q4.onnx")


if __name__ == "__main__":
    main()
