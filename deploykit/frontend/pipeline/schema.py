"""The keys of a pipeline file."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from deploykit.data.steps import Fit, Frame, PixelFormat
from deploykit.support.documents import NO_SWITCH

FORMAT_VERSION = 1
LONGEST_SIDE = 16384
LONGEST_STEP = 2**22
MOST_RESULTS = 100_000


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _as_text(value: object) -> object:
    """Many an ONNX value is named by a number."""
    return str(value) if type(value) is int else value


_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Side = Annotated[int, NO_SWITCH, Field(ge=1, le=LONGEST_SIDE)]
_Count = Annotated[int, NO_SWITCH, Field(ge=1, le=MOST_RESULTS)]
_Number = Annotated[float, NO_SWITCH, Field(allow_inf_nan=False)]
_Positive = Annotated[_Number, Field(gt=0)]
_Name = Annotated[str, BeforeValidator(_as_text)]
_Length = Annotated[int, NO_SWITCH, Field(ge=1, le=LONGEST_STEP)]
_Slide = str | list[Annotated[int, NO_SWITCH]]
Layout = Literal["nchw", "nhwc"]
Activation = Literal["none", "sigmoid", "softmax"]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class Size(_Section):
    width: _Side
    height: _Side


class Image(Size):
    format: Annotated[PixelFormat, _ANY_CASE]

    @pydantic.model_validator(mode="after")
    def _has_whole_chroma(self) -> Self:
        if self.format in ("nv12", "nv21", "i420") and (self.width % 2 or self.height % 2):
            raise ValueError(f"a frame in {self.format} has an even width and height")
        if self.format == "yuyv" and self.width % 2:
            raise ValueError("a frame in yuyv has an even width")
        return self


class ImageInput(_Section):
    image: Image
    fit: Annotated[Fit, _ANY_CASE] = "letterbox"
    fill: Annotated[int, NO_SWITCH, Field(ge=0, le=255)] = 114
    size: Size | None = None
    channels: Annotated[Literal["rgb", "bgr", "gray"] | None, _ANY_CASE] = None
    layout: Annotated[Layout | None, _ANY_CASE] = None
    mean: Annotated[list[_Number] | None, BeforeValidator(_as_list)] = None
    std: Annotated[list[_Positive] | None, BeforeValidator(_as_list)] = None

    @property
    def frame(self) -> Frame:
        return Frame(self.image.format, self.image.width, self.image.height, self.fit)


class Audio(_Section):
    rate: Annotated[int, NO_SWITCH, Field(ge=1000, le=384_000)]
    step: _Length | None = None
    full_scale: _Positive | None = None


class Features(_Section):
    """Lengths count samples. The convention fills in what the file leaves out."""

    convention: Annotated[Literal["micro", "kaldi", "librosa", "tensorflow"], _ANY_CASE]
    bands: Annotated[int, NO_SWITCH, Field(ge=2, le=1024)] | None = None
    coefficients: Annotated[int, NO_SWITCH, Field(ge=2)] | None = None
    window: Annotated[_Side, Field(ge=4)] | None = None
    hop: _Side | None = None
    fft: Annotated[_Side, Field(ge=4)] | None = None
    low: Annotated[_Number, Field(ge=0)] | None = None
    high: _Number | None = None
    taper: Annotated[Literal["hann", "hamming", "povey", "none"] | None, _ANY_CASE] = None
    preemphasis: Annotated[_Number, Field(ge=0, le=1)] | None = None
    power: Annotated[Literal[1, 2], NO_SWITCH] | None = None
    mel_scale: Annotated[Literal["slaney", "htk"] | None, _ANY_CASE] = None
    log: Annotated[Literal["ln", "log10", "db", "none"] | None, _ANY_CASE] = None
    floor: _Positive | None = None
    offset: _Positive | None = None
    energy: bool | None = None


class Intake(_Section):
    """How a model takes what comes before it."""

    shape: Annotated[list[_Length], Field(min_length=1)] | None = None
    time_axis: Annotated[int, NO_SWITCH] | None = None
    mean: Annotated[list[_Number] | None, BeforeValidator(_as_list)] = None
    std: Annotated[list[_Positive] | None, BeforeValidator(_as_list)] = None
    fill: _Number | None = None


class Link(Intake):
    model: str
    output: _Name | None = None
    slide: _Slide | None = None


def _short_for(key: str) -> BeforeValidator:
    """A section may be written as the text of that key alone."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class AudioInput(Intake):
    audio: Audio
    features: Annotated[Features | None, _short_for("convention")] = None
    through: Annotated[list[Annotated[Link, _short_for("model")]], BeforeValidator(_as_list)] = []


def _as_input(value: object) -> ImageInput | AudioInput:
    """A fault is then reported for the one kind that was meant."""
    is_audio = isinstance(value, dict) and {"audio", "features", "through"} & value.keys()
    return (AudioInput if is_audio else ImageInput).model_validate(value)


class Output(_Section):
    """A decoder fills in what the file leaves out, the first time that it is applied."""

    decode: str | None = None
    values: Annotated[list[_Name] | None, BeforeValidator(_as_list), Field(min_length=1)] = None
    through: str | None = None
    names: list[_Name] | str | None = None
    min_score: Annotated[_Number, Field(ge=0, lt=1)] | None = None
    max_iou: Annotated[_Number, Field(ge=0, le=1)] | None = None
    max_count: _Count | None = None
    class_count: _Count | None = None
    suppression: Annotated[Literal["drop", "blend"] | None, _ANY_CASE] = None
    per_class: bool | None = None
    activation: Annotated[Activation | None, _ANY_CASE] = None
    background: bool | None = None
    units: Annotated[Literal["pixels", "fractions"] | None, _ANY_CASE] = None
    anchors: str | None = None
    variances: Annotated[list[_Positive], Field(min_length=2, max_length=2)] | None = None
    order: Annotated[Literal["xy", "yx"] | None, _ANY_CASE] = None
    boxes: Annotated[Literal["offsets", "corners"] | None, _ANY_CASE] = None
    layout: Annotated[Layout | None, _ANY_CASE] = None

    @pydantic.model_validator(mode="after")
    def _takes_a_file_to_decode(self) -> Self:
        if self.decode and self.decode.lower().endswith(".onnx") and not self.through:
            self.decode, self.through = None, self.decode
        self.decode = self.decode and self.decode.lower()
        return self


class Settings(_Section):
    version: Annotated[Literal[1], NO_SWITCH] = 1
    description: str | None = None
    model: str
    slide: dict[_Name, _Slide] = {}
    inputs: dict[str, Annotated[ImageInput | AudioInput, BeforeValidator(_as_input)]] = {}
    outputs: dict[str, Output] = {}
    """With none, the model's own are given as they are."""

    @property
    def images(self) -> dict[str, ImageInput]:
        return {name: each for name, each in self.inputs.items() if isinstance(each, ImageInput)}

    @property
    def sounds(self) -> dict[str, AudioInput]:
        return {name: each for name, each in self.inputs.items() if isinstance(each, AudioInput)}

    @property
    def prepared_inputs(self) -> list[str]:
        """Those that have a step before the model, if only a window."""
        return list({**self.inputs, **self.slide})
