"""The boxes that each picture of a dataset holds, from COCO's JSON or YOLO's text files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from deploykit.data.datasets import Dataset, Samples
from deploykit.data.label_files import FileFinder, files_for_samples, read_json
from deploykit.data.labels import CLASSES_HINT
from deploykit.data.steps import BOXES, CLASSES
from deploykit.data.tensors import Tensors
from deploykit.data.text_tables import is_number, read_lines
from deploykit.errors import InputError, suggest
from deploykit.support.terminal import one_line

_Side = Annotated[pydantic.FiniteFloat, pydantic.Field(ge=0)]
_Row = tuple[float, ...]
"""The class, the four edges, and whether it is a crowd."""

# Tools round a box at the picture's edge to a little past it.
_SLACK = 0.05
_NO_LABELS = ("classes.txt", "labels.txt", "readme.txt")


class _Image(pydantic.BaseModel):
    id: int | str
    file_name: str
    width: _Side | None = None
    height: _Side | None = None


class _Annotation(pydantic.BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[pydantic.FiniteFloat, pydantic.FiniteFloat, _Side, _Side]
    iscrowd: bool = False


class _Category(pydantic.BaseModel):
    id: int
    name: str = ""


class _Coco(pydantic.BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class BoxLabels:
    """`boxes` in the pixels of the upright picture, `classes` and `crowds`."""

    arrays_used: Sequence[str] = ()

    def __init__(
        self, source: object, samples: Samples, class_count: int, classes: Sequence[str]
    ) -> None:
        path = Path(str(source)) if isinstance(source, str | Path) else None
        if not path or not (path.is_dir() or path.suffix.lower() == ".json"):
            raise InputError(
                "--labels: a detector's are COCO's .json file, or a folder of YOLO's .txt files"
                f"{f', and {path} is neither' if path else ''}"
            )
        self.origin, self._samples, self._class_count = str(path), samples, class_count
        if not samples.dataset.files:
            raise InputError(
                f"{path}: boxes name their pictures, and {samples.dataset.origin} is not a folder"
            )
        self.names = list(classes)
        self.notes: list[str] = []
        self._rows: dict[int, list[_Row]] = {}
        self._files: dict[int, Path] = {}
        if path.is_dir():
            self._find_yolo_files(path, samples.dataset)
        else:
            self._read_coco(path)
        counts = [(~each["crowds"]).sum() for each in self.take(range(len(samples)))]
        if not any(counts):
            raise InputError(f"{path}: it has no box in any picture of {samples.dataset.origin}")

    def take(self, numbers: Sequence[int]) -> Iterator[Tensors]:
        for number in numbers:
            rows = self._read_yolo(number) if number in self._files else self._rows.get(number, [])
            table = np.array(rows, np.float64).reshape(-1, 6)
            yield {
                BOXES: table[:, 1:5],
                CLASSES: table[:, 0].astype(np.int64),
                "crowds": table[:, 5] > 0,
            }

    def _find_yolo_files(self, folder: Path, dataset: Dataset) -> None:
        self._files = files_for_samples(folder, (".txt",), dataset, but=_NO_LABELS)
        if self._files and (empty := len(dataset.files) - len(self._files)):
            self.notes.append(f"Pictures with no file in {folder}, and so no boxes: {empty:,}.")

    def _read_yolo(self, number: int) -> list[_Row]:
        path, size, rows = self._files[number], np.array(self._samples.placement(number).size), []
        is_empty = path.is_file() and not path.stat().st_size
        for line, text in enumerate(() if is_empty else read_lines(path, "file of boxes"), 1):
            if not (cells := text.split()) or cells[0].startswith("#"):
                continue
            is_outline = len(cells) >= 7 and len(cells) % 2 == 1
            if not (len(cells) == 5 or is_outline) or not all(map(is_number, cells)):
                raise InputError(
                    f"{path}:{line}: a box is a class number, its centre, its width and its height"
                )
            label, numbers = float(cells[0]), np.array(cells[1:], np.float64).reshape(-1, 2)
            if not (np.abs(numbers - 0.5) <= 0.5 + _SLACK).all():
                raise InputError(
                    f"{path}:{line}: YOLO's boxes are shares of the picture, from 0 to 1",
                    "Divide pixels by the picture's width and height.",
                )
            if not label.is_integer() or not 0 <= label < self._class_count:
                raise InputError(
                    f"{path}:{line}: the class is {label:g}, and the model's run from 0 to "
                    f"{self._class_count - 1}"
                )
            if is_outline:
                low, high = numbers.min(0), numbers.max(0)
            else:
                low, high = numbers[0] - numbers[1] / 2, numbers[0] + numbers[1] / 2
            rows.append((label, *(low * size), *(high * size), False))
        return rows

    def _read_coco(self, path: Path) -> None:
        try:
            coco = _Coco.model_validate(read_json(path))
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "the file"
            raise InputError(f"{path}: not COCO's JSON: {where}: {fault['msg']}") from error
        classes, by_image = self._classes_of(coco), defaultdict[str, list[_Row]](list)
        known = {str(image.id) for image in coco.images}
        if len(known) < len(coco.images):
            raise InputError(f"{path}: two of its images have one id")
        for position, each in enumerate(coco.annotations):
            if each.category_id not in classes or str(each.image_id) not in known:
                raise InputError(
                    f"{path}: annotations.{position}: its category or its image is not listed"
                )
            x, y, width, height = each.bbox
            row = (classes[each.category_id], x, y, x + width, y + height, each.iscrowd)
            by_image[str(each.image_id)].append(row)
        dataset = self._samples.dataset
        finder = FileFinder(dataset.files)
        for image in coco.images:
            if (number := finder.find(image.file_name)) is None:
                continue
            if number in self._rows:
                raise InputError(f"{path}: two of its images are '{dataset.name_of(number)}'")
            self._check_size(image, number)
            self._rows[number] = by_image[str(image.id)]
        if missing := [n for n in range(len(dataset.files)) if n not in self._rows]:
            more = f" and {len(missing) - 1:,} more" if missing[1:] else ""
            raise InputError(f"{path}: its images lack '{dataset.name_of(missing[0])}'{more}")

    def _check_size(self, image: _Image, number: int) -> None:
        width, height = self._samples.placement(number).size
        if image.width and image.height and (image.width, image.height) != (width, height):
            raise InputError(
                f"{self.origin}: it has '{one_line(image.file_name)}' as {image.width:g}x"
                f"{image.height:g}, and a viewer shows {width}x{height}",
                "The boxes were drawn on another size, or before EXIF's rotation.",
            )

    def _classes_of(self, coco: _Coco) -> dict[int, int]:
        """By name or else, as COCO's 80 classes have ids up to 90, in the order of their ids."""
        used = {each.category_id for each in coco.annotations}
        categories = sorted(coco.categories, key=lambda category: category.id)
        if self.names:
            for each in categories:
                if each.id in used and each.name not in self.names:
                    raise InputError(
                        f"{self.origin}: '{one_line(each.name)}' is none of the model's classes",
                        one_line(suggest(each.name, self.names)),
                    )
            return {c.id: self.names.index(c.name) for c in categories if c.id in used}
        # Some tools list a background, or a parent of all classes, first.
        if len(categories) == self._class_count + 1 and categories[0].id not in used:
            del categories[0]
        if len(categories) != self._class_count:
            raise InputError(
                f"{self.origin}: it has {len(categories):,} categories, and the model "
                f"{self._class_count:,} classes, so their numbers are not known",
                CLASSES_HINT,
            )
        self.names = [category.name for category in categories]
        return {category.id: number for number, category in enumerate(categories)}
