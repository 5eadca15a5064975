"""The table of traits agrees with the schemas of ONNX and of ONNX Runtime."""

import onnx
from onnxruntime.capi._pybind_state import get_all_operator_schema

from deploykit.compiler.operators import registry
from deploykit.frontend.traits import operators_where, traits_of

# The latest version of each comes last.
SCHEMAS = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
INPUTS = {schema.name: [each.name.lower() for each in schema.inputs] for schema in SCHEMAS}
CONVERTED = {name for _, name in registry._CONVERTERS}


def test_every_row_names_an_operator():
    standard = {schema.name for schema in onnx.defs.get_all_schemas()}
    assert operators_where(lambda _: True) <= INPUTS.keys() | standard | CONVERTED | {"Requantize"}


def test_scales_and_zero_points_are_where_the_schemas_have_them():
    # QLinearConcat's operands have one name among them.
    for name in operators_where(lambda t: t.quantized or t.rounds) - {"QLinearConcat"}:
        traits, inputs = traits_of(name), INPUTS[name]
        scales = {operand.scale for operand in traits.quantized} - {None}
        zero_points = {operand.zero_point for operand in traits.quantized}
        if traits.result_scale is not None:
            scales.add(traits.result_scale)
            zero_points.add(traits.result_scale + 1)
        assert scales == {i for i, called in enumerate(inputs) if "scale" in called}, name
        assert zero_points == {i for i, called in enumerate(inputs) if "zero" in called}, name


def test_no_layer_that_compiles_lacks_its_family():
    words = {"Conv": "convolution", "MatMul": "matrix product", "Gemm": "matrix product"}
    words |= {"Attention": "attention", "LSTM": "recurrence", "Reduce": "reduction"}
    for name in CONVERTED & INPUTS.keys():
        for word, family in words.items():
            assert word not in name or traits_of(name).family == family, name
