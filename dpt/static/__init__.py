"""Static programs: build once with `enable_static`, then run with an Executor."""

from dpt.nn.parameters import create_parameter
from dpt.runtime.strategies import BuildStrategy, ExecutionStrategy
from dpt.static import nn
from dpt.static.compiled import CompiledProgram, cpu_places
from dpt.static.executor import Executor
from dpt.static.gradients import append_backward, gradients
from dpt.static.input_spec import InputSpec
from dpt.static.program import (
    Program,
    create_global_var,
    data,
    default_main_program,
    default_startup_program,
    program_guard,
)
from dpt.static.saving import load_inference_model, save_inference_model
from dpt.tensor.scope import Scope, global_scope, scope_guard

__all__ = [
    "BuildStrategy",
    "CompiledProgram",
    "ExecutionStrategy",
    "Executor",
    "InputSpec",
    "Program",
    "Scope",
    "append_backward",
    "cpu_places",
    "create_global_var",
    "create_parameter",
    "data",
    "default_main_program",
    "default_startup_program",
    "global_scope",
    "gradients",
    "load_inference_model",
    "nn",
    "program_guard",
    "save_inference_model",
    "scope_guard",
]
