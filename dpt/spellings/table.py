"""Other frameworks' spellings, and what to use in their place.

A key may hold several spellings. One that dpt has is passed over, and one that differs from dpt's
only in case or underscores, as `Conv2d` does, needs no entry. A remedy follows the word "Use",
unless it begins with a capital.
"""

_PLACED = "Leave it out: tensors and layers follow `dpt.set_device`, or `dpt-launch --device gpu`"
_STEP = "`dpt.data_parallel` on the function that holds forward, backward and update"
_LOADER = "a plain `dpt.io.DataLoader`, whose `batch_size` is the whole batch's"
_FLUID = "the names of `dpt.static`, as docs/migrating.md lists them"

# Each has one remedy, or several. The first that fits a function is given, and a remedy that begins
# with `parameter=` fits only the functions that have that parameter.
KEYWORDS: dict[str, str | tuple[str, ...]] = {
    "dim": "`axis=`",
    "dims": ("`perm=`", "`repeat_times=`", "`axis=`"),
    "keepdims": "`keepdim=`",
    "start_dim": "`start_axis=`",
    "end_dim": "`stop_axis=`",
    "size": "`shape=`",
    "ord": "`p=`",
    "correction": "`unbiased=`",
    "split_size split_size_or_sections": "`num_or_sections=`, where a number counts the parts",
    "requires_grad": ("`stop_gradient=False`", "`x.stop_gradient = False` on the result"),
    "gradient": "`grad_tensor=`",
    "device place pin_memory": _PLACED,
    "generator": "`dpt.seed`",
    "inplace out": "Leave it out, and use the result",
    "name": "Leave it out",
    "target": "`label=`",
    "bias": "`bias_attr=`",
    "affine elementwise_affine": "`weight_attr=False` and `bias_attr=False` to have none",
    "track_running_stats": "`use_global_stats=`",
    "eps": "`epsilon=`",
    "count_include_pad": "`exclusive=`, which is its opposite",
    "return_indices": "`return_mask=`",
    "norm_first": "`normalize_before=`",
    "batch_first": ("`time_major=`, which is its opposite", "Leave it out: the batch comes first"),
    "bidirectional": '`direction="bidirect"`',
    "nonlinearity": "`activation=`",
    "lr params": "`learning_rate=` and `parameters=`, both by name",
    "betas": "`beta1=` and `beta2=`",
    "alpha": "`rho=`",
    "momentum": "`dpt.optimizer.Momentum`, if this is SGD",
    "nesterov": "`use_nesterov=`",
    "set_to_none": "`set_to_zero=`, which is its opposite",
    "sampler": "`batch_sampler=dpt.io.BatchSampler(sampler=sampler, batch_size=...)`",
}

# By the module or the class that lacks them.
ATTRIBUTES: dict[str, dict[str, str]] = {
    "dpt": {
        "tensor as_tensor from_numpy FloatTensor LongTensor": "`dpt.to_tensor(data)`",
        "cat": "`dpt.concat`",
        "clamp": "`dpt.clip`",
        "permute": "`dpt.transpose`",
        "mul": "`dpt.multiply`",
        "div": "`dpt.divide`",
        "sub": "`dpt.subtract`",
        "eq": "`dpt.equal`",
        "mod floor_mod": "`dpt.remainder`",
        "rand_like": "`dpt.rand(x.shape)`",
        "randn_like": "`dpt.randn(x.shape)`",
        "float": "`dpt.float32`",
        "double": "`dpt.float64`",
        "half": "`dpt.float16`",
        "long": "`dpt.int64`",
        "manual_seed": "`dpt.seed`",
        "inference_mode": "`dpt.no_grad`",
        "autocast": "`dpt.amp.auto_cast`",
        "optim": "`dpt.optimizer`",
        "cuda": "`dpt.is_compiled_with_cuda()` to look for a GPU, and `dpt.set_device` to take it",
        "device": '`dpt.set_device("gpu")`, after which tensors and layers follow',
        "compile DataParallel": _STEP,
        "fluid base framework": _FLUID,
        "MLUPlace NPUPlace XPUPlace IPUPlace": "`dpt.CustomPlace`, with that device's plug-in",
    },
    "dpt.nn": {
        "Module": "`nn.Layer`",
        "ModuleList": "`nn.LayerList`",
        "ModuleDict": "`nn.LayerDict`",
        "Parameter": "`dpt.create_parameter(shape, dtype, default_initializer=...)`",
        "ConvTranspose1d": "`nn.Conv1DTranspose`",
        "ConvTranspose2d": "`nn.Conv2DTranspose`",
        "ConvTranspose3d": "`nn.Conv3DTranspose`",
        "ReflectionPad1d ReflectionPad2d": "`nn.Pad1D` or `nn.Pad2D`, with `mode='reflect'`",
        "ReplicationPad1d ReplicationPad2d": "`nn.Pad1D` or `nn.Pad2D`, with `mode='replicate'`",
        "HuberLoss": "`nn.SmoothL1Loss`",
        "loss": "`dpt.nn` itself, as in `nn.MSELoss`",
        "init": "`nn.initializer`, whose classes a layer takes as `weight_attr`",
        "DataParallel parallel": _STEP,
    },
    "dpt.nn.functional": {
        "conv_transpose1d": "`F.conv1d_transpose`",
        "conv_transpose2d": "`F.conv2d_transpose`",
        "conv_transpose3d": "`F.conv3d_transpose`",
        "huber_loss": "`F.smooth_l1_loss`",
    },
    "dpt.optimizer": {"lr_scheduler": "`dpt.optimizer.lr`"},
    "dpt.optimizer.lr": {
        "StepLR": "`dpt.optimizer.lr.StepDecay`",
        "MultiStepLR": "`dpt.optimizer.lr.MultiStepDecay`",
        "ExponentialLR": "`dpt.optimizer.lr.ExponentialDecay`",
        "CosineAnnealingLR": "`dpt.optimizer.lr.CosineAnnealingDecay`",
        "LambdaLR": "`dpt.optimizer.lr.LambdaDecay`",
        "ReduceLROnPlateau": "`dpt.optimizer.lr.ReduceOnPlateau`",
    },
    "dpt.io": {"DistributedSampler DistributedBatchSampler": _LOADER},
    "dpt.utils": {"data": "`dpt.io`"},
    "dpt.jit": {"to_static script trace": f"{_STEP}, or `dpt.jit.save` to export"},
    "dpt.static.nn": {"sequence_lod": "`dpt.static.nn.sequence_pool`"},
    "dpt.distributed": {
        "init_process_group destroy_process_group init_parallel_env fleet": (
            "Leave it out: `dpt-launch` connects the workers"
        ),
        "ParallelEnv": "`dpt.distributed.get_rank()` and `dpt.distributed.get_world_size()`",
    },
    "dpt.Tensor": {
        "size": "`x.shape[0]` or `x.shape`, since `x.size` is the number of elements",
        "view view_as reshape_as": "`x.reshape([-1, 2])`, with the shape as one list",
        "permute": "`x.transpose([1, 0])`",
        "repeat": "`x.tile([2, 1])`",
        "contiguous": "Leave it out",
        "float double half long int bool type to": '`x.astype("float32")`, with the type\'s name',
        "type_as": "`x.astype(other.dtype)`",
        "cuda device place": _PLACED,
        "requires_grad_": "`x.stop_gradient = False`",
        "gradient": "`x.grad`",
        "retain_grad retain_grads": "`dpt.grad(loss, x)`, or `x.register_hook(hook)`",
        "grad_fn": "`x.is_leaf` and `x.stop_gradient`",
        "clamp": "`x.clip(min, max)`",
        "mul": "`x.multiply(y)`",
        "div": "`x.divide(y)`",
        "sub": "`x.subtract(y)`",
        "mul_": "`x.multiply_(y)`",
        "div_": "`x.divide_(y)`",
        "sub_": "`x.subtract_(y)`",
        "copy_": "`x.set_value(y)`",
        "clamp_ clip_": "`x = x.clip(min, max)`, or for a parameter `x.set_value`",
        "masked_fill_": "`x[mask] = value`",
        "normal_ uniform_": "an initializer, as in `nn.initializer.Normal(0, 0.02)(x)`",
        "eq": "`x == y`",
        "ne": "`x != y`",
        "softmax": "`F.softmax(x, axis)`",
        "log_softmax": "`F.log_softmax(x, axis)`",
        "relu": "`F.relu(x)`",
        "new_zeros": "`dpt.zeros(shape, x.dtype)`",
        "new_ones": "`dpt.ones(shape, x.dtype)`",
        "values indices": "`x.max(axis)` for values and `x.argmax(axis)` for their places",
    },
    "dpt.nn.Layer": {
        "zero_grad": "`layer.clear_gradients()`",
        "load_state_dict set_dict load_dict": "`layer.set_state_dict(state)`",
        "modules": "`layer.sublayers(include_self=True)`",
        "named_modules": "`layer.named_sublayers(include_self=True)`",
        "add_module": "`layer.add_sublayer(name, sublayer)`",
        "register_parameter": "`layer.add_parameter(name, parameter)`",
        "register_forward_hook": "`layer.register_forward_post_hook(hook)`",
        "requires_grad_": "`x.stop_gradient` on each of `layer.parameters()`",
        "float double half": '`layer.astype("float32")`, with the type\'s name',
        "cuda cpu": _PLACED,
    },
    "dpt.optimizer.Optimizer": {
        "zero_grad": "`optimizer.clear_grad()`",
        "load_state_dict": "`optimizer.set_state_dict(state)`",
        "param_groups": "`optimizer.get_lr()` and `optimizer.set_lr(rate)`",
    },
    "dpt.optimizer.lr.LRScheduler": {
        "get_last_lr": "`schedule.last_lr`",
        "load_state_dict": "`schedule.set_state_dict(state)`",
    },
    "dpt.runtime.data_parallel.DataParallel": {
        "parameters named_parameters state_dict set_state_dict load_state_dict train eval to "
        "module": f"the layer itself, with {_STEP}",
        "no_sync": "`dpt.data_parallel(micro_batches=4)`",
    },
}


def each_spelling(table: dict[str, str]) -> dict[str, str]:
    return {name: remedy for names, remedy in table.items() for name in names.split()}


def sentence(remedy: str) -> str:
    return f"{remedy}." if remedy[0].isupper() else f"Use {remedy}."
