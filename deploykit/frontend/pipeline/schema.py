"""The keys of a pipeline file."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from deploykit.data.steps import Fit, Frame, PixelFormat
from deploykit.support.documents import NO_SWITCH

FORMAT_VERSION = 1
LONGEST_SIDE = 16384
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
    inputs: dict[str, ImageInput] = {}
    outputs: dict[str, Output] = {}
    """With none, the model's own are given as they are."""
