"""Puts the benchmark models in a folder as ONNX: usage `export_models.py FOLDER NAME...`.

Run it through scripts/fetch-models, which gives it an environment with PyTorch.
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

IMAGE = (1, 3, 224, 224)


class ResidualBlock(nn.Module):
    """Its attributes are named as in timm's checkpoints."""

    def __init__(self, channels: int, layers: list[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth, current = len(layers), channels
        for number, (width, kernel, stride) in enumerate(layers, 1):
            conv = nn.Conv2d(current, width, kernel, stride, kernel // 2, bias=False)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(width))
            current = width
        stride = max(layer[2] for layer in layers)
        projection = nn.Conv2d(channels, current, 1, stride, bias=False), nn.BatchNorm2d(current)
        self.downsample = nn.Sequential(*(projection if (stride, current) != (1, channels) else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            y = y.relu() if number < self.depth else y
        return (y + self.downsample(x)).relu()


def resnet(name: str, counts: list[int], bottleneck: bool) -> nn.Module:
    model, channels = nn.Sequential(), 64
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.act1, model.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for stage, count in enumerate(counts):
        blocks, width = nn.Sequential(), 64 << stage
        for index in range(count):
            stride = 2 if stage and not index else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if bottleneck else basic
            blocks.append(ResidualBlock(channels, layers))
            channels = layers[-1][0]
        model.add_module(f"layer{stage + 1}", blocks)
    model.pool, model.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model.fc = nn.Linear(channels, 1000)
    model.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    return model


class Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.classifier(image).logits


def mobilenet_v2() -> nn.Module:
    """Seeded random weights, with BatchNorm statistics that keep the activations alive."""
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = Logits(MobileNetV2ForImageClassification(config)).train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.randn(8, *IMAGE[1:]))
    return model


def vit_base() -> nn.Module:
    from transformers import ViTForImageClassification

    name = "google/vit-base-patch16-224"
    return Logits(ViTForImageClassification.from_pretrained(name, attn_implementation="eager"))


class Encoder(nn.Module):
    """Whisper tiny's, on 30 seconds of sound."""

    def __init__(self) -> None:
        from transformers import WhisperModel

        super().__init__()
        whole = WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
        self.encoder = whole.encoder

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.encoder(features).last_hidden_state


class Tagger(nn.Module):
    """Two bidirectional LSTM layers over tokens, with seeded random weights."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(1000, 64)
        self.lstm = nn.LSTM(64, 128, num_layers=2, bidirectional=True, batch_first=True)
        self.tags = nn.Linear(256, 12)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.embedding(tokens))[0])


EXPORTS = {
    "resnet18": lambda: resnet("resnet18", [2, 2, 2, 2], bottleneck=False),
    "resnet50": lambda: resnet("resnet50", [3, 4, 6, 3], bottleneck=True),
    "mobilenetv2": mobilenet_v2,
    "vit-base": vit_base,
    "whisper-encoder": Encoder,
    "lstm": Tagger,
}
# The input, the output, an example and its symbolic axes, for models that take no image.
SIGNATURES = {
    "whisper-encoder": ("features", "states", torch.zeros(1, 80, 3000), {}),
    "lstm": ("tokens", "logits", torch.zeros(1, 8, dtype=torch.int64), {1: "length"}),
}
QUANTIZED = {"mobilenetv2-qdq": "QDQ", "resnet18-qdq": "QDQ", "resnet18-qoperator": "QOperator"}
DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def export(name: str, path: Path) -> None:
    given, made, example, axes = SIGNATURES.get(name, ("image", "logits", torch.zeros(IMAGE), {}))
    labels = {"input_names": [given], "output_names": [made], "dynamic_axes": {given: axes}}
    model = EXPORTS[name]().eval()
    torch.onnx.export(model, (example,), str(path), opset_version=17, dynamo=False, **labels)


def quantize(source: Path, path: Path, form: str) -> None:
    """Calibrated on seeded noise, which is what `verify` feeds it."""
    from onnxruntime import quantization

    class Noise(quantization.CalibrationDataReader):
        images = iter(torch.randn(8, *IMAGE, generator=torch.Generator().manual_seed(0)).numpy())

        def get_next(self) -> dict | None:
            image = next(self.images, None)
            return None if image is None else {"image": image}

    quantization.quantize_static(
        source,
        path,
        Noise(),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QInt8
        if form == "QDQ"
        else quantization.QuantType.QUInt8,
    )


def main(folder: Path, names: list[str]) -> None:
    for name in names:
        draft = folder / f"{name}.part"
        if name in DOWNLOADS:
            shutil.copyfile(hf_hub_download(*DOWNLOADS[name]), draft)
        elif name in QUANTIZED:
            source = folder / f"{name.partition('-')[0]}.onnx"
            if not source.exists():
                main(folder, [source.stem])
            quantize(source, draft, QUANTIZED[name])
        else:
            export(name, draft)
        draft.rename(folder / f"{name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or [*EXPORTS, *DOWNLOADS, *QUANTIZED])
