"""Calls C++ ops whose second input may be left out: python examples/custom_op/optional_add.py"""

from pathlib import Path

import dpt

ops = dpt.cpp_extension.load("optional_add", [Path(__file__).with_name("optional_add.cc")])

x = dpt.to_tensor([1.0, 2.0], stop_gradient=False)
y = dpt.to_tensor([10.0, 20.0])
for call, out in {
    "custom_add(x)": ops.custom_add(x),
    "custom_add(x, y)": ops.custom_add(x, y),
    "custom_add_vec(x)": ops.custom_add_vec(x),
    "custom_add_vec(x, [y, y])": ops.custom_add_vec(x, [y, y]),
}.items():
    (gradient,) = dpt.grad(out, x)
    print(f"{call} = {out.tolist()}, with gradient {gradient.tolist()}")
