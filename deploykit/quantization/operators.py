"""The operators that have an integer form, by kind."""

from deploykit.frontend.traits import PRODUCTS, movers

WEIGHTED = (*PRODUCTS, "Gather")
SQUASHES = ("Sigmoid", "Softmax")
TWO_OPERANDS = (*PRODUCTS, "Add", "Mul", "PRelu", "Sub")
TRANSCENDENTAL = (*SQUASHES, "Elu", "Erf", "Gelu", "Mish", "Selu", "Softplus", "Tanh")
FUNCTIONS = (*TRANSCENDENTAL, "Abs", "HardSigmoid", "HardSwish", "LeakyRelu", "Neg")
LAYERS = (*TWO_OPERANDS, *FUNCTIONS, "ArgMax", "AveragePool", "GlobalAveragePool", "ReduceMean")
# Each result is one of the operand's elements, so both have one scale.
SELECTS = movers("rearranges", "shuffles", "selects", "picks extremes") - {"ReduceMin"}
MOVES = (*SELECTS, "Clip", "Concat", "Pad", "Relu", "Resize")
