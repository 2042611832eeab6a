"""A network with the loops that train, evaluate and run it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.amp import GradScaler
from dpt.callbacks import Callback, LRScheduler, ModelCheckpoint, ProgBarLogger
from dpt.callbacks.base import at_least
from dpt.hapi import steps, weights
from dpt.hapi.batches import Inputs, Splitter, as_fields, length_of, loader_of, warn_if_unused
from dpt.hapi.callback_list import CallbackList
from dpt.hapi.passes import go_through
from dpt.hapi.run import Run
from dpt.hapi.summary import summary
from dpt.hapi.tally import Tally, names_of
from dpt.metric import Metric
from dpt.nn import Layer
from dpt.optimizer import Optimizer
from dpt.runtime.data_parallel import data_parallel
from dpt.runtime.workers import signals
from dpt.static import BuildStrategy, InputSpec
from dpt.static.program import in_dynamic_mode
from dpt.tensor.tensor import Parameter, Tensor

Callbacks: TypeAlias = Callback | Sequence[Callback] | None
Specs: TypeAlias = InputSpec | Sequence[InputSpec] | None


class Model:
    """A network with the loops that train, evaluate and run it, at any worker count.

    Each batch is one step, so every worker must make the same calls. A batch's first fields go to
    the network, and the rest are labels. Of a dict, the keys that `forward` names go to it.

    Args:
        network: The layer to train.
        inputs: An `InputSpec` for each input, if `forward` leaves their number in doubt.
        labels: Likewise for the labels.

    Example:
        >>> model = dpt.Model(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)))
        >>> optimizer = dpt.optimizer.Adam(0.01, parameters=model.parameters())
        >>> model.prepare(optimizer, nn.CrossEntropyLoss(), dpt.metric.Accuracy())
        >>> model.fit(dpt.dataset.mnist.train(), batch_size=100, verbose=0)
        >>> model.evaluate(dpt.dataset.mnist.test(), batch_size=100, verbose=0)["acc"] > 0.8
        True
    """

    stop_training = False
    """A callback sets it to end `fit` after this epoch. Rank 0's value counts."""

    def __init__(self, network: Layer, inputs: Specs = None, labels: Specs = None) -> None:
        if not isinstance(network, Layer):
            raise TypeError(f"Model takes an nn.Layer, not {network!r}.")
        self._input_specs, label_specs = as_fields(inputs), as_fields(labels)
        if not all(isinstance(spec, InputSpec) for spec in self._input_specs + label_specs):
            raise TypeError("Model's inputs and labels are each a dpt.static.InputSpec, or a list.")
        label_count = None if labels is None else len(label_specs)
        self._splitter = Splitter(network, len(self._input_specs) or None, label_count)
        self._latest_inputs: Inputs = ()
        self._setup = steps.Setup(network, None, None, (), None, None)
        Model.prepare(self)

    @property
    def network(self) -> Layer:
        """The layer that it wraps."""
        return self._setup.network

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that `prepare` was given."""
        return self._setup.optimizer

    _optimizer = optimizer  # as callbacks for Paddle know it

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        """The network's parameters."""
        return self.network.parameters(include_sublayers)

    def prepare(
        self,
        optimizer: Optimizer | None = None,
        loss: Callable[..., Any] | None = None,
        metrics: Metric | Sequence[Metric] | None = None,
        amp_configs: str | Mapping[str, Any] | None = None,
        *,
        trace: bool = True,
        micro_batches: int = 1,
        build_strategy: BuildStrategy | None = None,
    ) -> None:
        """Say how to train and what to measure.

        Args:
            optimizer: Needed to train.
            loss: Gets the outputs and then the labels. It returns one number, or a list of them
                whose sum is minimized.
            metrics: Each gets the outputs and then the labels.
            amp_configs: `"O1"` to train in mixed precision, or a dict of `GradScaler`'s options,
                perhaps with `"level"` and `"dtype"`.
            trace: As for `dpt.data_parallel`.
            micro_batches: Likewise.
            build_strategy: Likewise.
        """
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"prepare takes an optimizer first, not {optimizer!r}.")
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise TypeError(f"loss must be a function, or a layer such as MSELoss(), not {loss!r}.")
        for metric in (measures := as_fields(metrics)):
            if not isinstance(metric, Metric):
                raise TypeError(f"{metric!r} is not an instance of dpt.metric.Metric.")
        names = ["loss", "step", "batch_size", *names_of(measures)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two logged values are called {repeated[0]!r}. Rename the metric.")
        as_step = data_parallel(
            trace=trace, micro_batches=micro_batches, build_strategy=build_strategy
        )
        computes = tuple(map(steps.compute_in_step, measures))
        self._setup = steps.Setup(self.network, optimizer, loss, computes, *_amp_of(amp_configs))
        self._metrics: tuple[Metric, ...] = measures
        self._train_step, self._update_step = as_step(steps.train_step), as_step(steps.update_step)
        self._eval_step, self._predict_step = as_step(steps.eval_step), as_step(steps.predict_step)

    def fit(
        self,
        train_data: Any = None,
        eval_data: Any = None,
        batch_size: int | Sequence[int] = 1,
        epochs: int = 1,
        eval_freq: int = 1,
        log_freq: int = 10,
        save_dir: str | os.PathLike[str] | None = None,
        save_freq: int = 1,
        verbose: int = 2,
        drop_last: bool = False,
        shuffle: bool = True,
        num_workers: int = 0,
        callbacks: Callbacks = None,
        accumulate_grad_batches: int = 1,
        num_iters: int | None = None,
    ) -> None:
        """Train the network. If `save_dir` holds a checkpoint, go on from there.

        Args:
            train_data: A data set, or a `DataLoader`.
            eval_data: Likewise, to validate on after an epoch.
            batch_size: Of the whole batch; or a pair, for training and for validation.
            epochs: How many, counting those of a run that is resumed.
            eval_freq: Every how many epochs to validate, beginning with the first.
            log_freq: As for `callbacks.ProgBarLogger`.
            save_dir: Where to save, also on SIGTERM and SIGUSR1.
            save_freq: As for `callbacks.ModelCheckpoint`.
            verbose: As for `callbacks.ProgBarLogger`.
            drop_last: Whether to leave out a short last training batch.
            shuffle: Whether each epoch has a new order. A stream is read as it comes.
            num_workers: Threads that read ahead. Like the last two and `batch_size`, it is for a
                data set; a `DataLoader` has its own.
            callbacks: One or more `callbacks.Callback`s.
            accumulate_grad_batches: Of how many batches the gradients are **summed** for an update.
            num_iters: In place of `epochs`, how many batches to train on.
        """
        self._require_training("fit")
        if train_data is None:
            raise TypeError("fit needs train_data: a data set, or a DataLoader.")
        if isinstance(train_data, np.ndarray | Tensor) and isinstance(eval_data, type(train_data)):
            raise TypeError("fit takes data sets, not x and y: use dpt.io.TensorDataset([x, y]).")
        train_size, eval_size = batch_size if isinstance(batch_size, Sequence) else [batch_size] * 2
        loader = loader_of(train_data, train_size, num_workers, shuffle, drop_last)
        eval_loader = None if eval_data is None else loader_of(eval_data, eval_size, num_workers)
        warn_if_unused(train_size, loader, eval_loader)
        listed = _listed(callbacks, log_freq, verbose)
        listed.ensure(LRScheduler())
        saving = listed.ensure(ModelCheckpoint(save_freq))
        length, limit = length_of(loader), _limit(num_iters)
        run = Run(
            *(self, loader, eval_loader, listed, saving),
            epochs=at_least(0, "epochs", epochs),
            eval_freq=at_least(1, "eval_freq", eval_freq),
            accumulate=at_least(1, "accumulate_grad_batches", accumulate_grad_batches),
            num_iters=limit,
        )
        listed.attach(
            self,
            epochs=epochs if limit is None else length and math.ceil(limit / length),
            steps=length,
            validates=eval_loader is not None,
            **self._params(verbose, save_dir or saving.save_dir),
        )
        with signals.listening_ends():
            run.fit()

    def evaluate(
        self,
        eval_data: Any,
        batch_size: int = 1,
        log_freq: int = 10,
        verbose: int = 2,
        num_workers: int = 0,
        callbacks: Callbacks = None,
        num_iters: int | None = None,
    ) -> dict[str, Any]:
        """Measure the network on a data set or a `DataLoader`. The arguments are as for `fit`.

        Returns:
            Each metric by name, and `"loss"`: a list with each loss's mean over the samples.
        """
        if not (names := self._log_names()):
            raise RuntimeError("There is nothing to measure. Give prepare() a loss or metrics.")
        loader = loader_of(eval_data, batch_size, num_workers)
        listed, limit = _listed(callbacks, log_freq, verbose), _limit(num_iters)
        warn_if_unused(batch_size, loader)
        length = min(filter(None, [length_of(loader), limit]), default=None)
        listed.attach(self, steps=length, **self._params(verbose))
        # A callback may evaluate in the middle of an epoch.
        earlier = [(dict(vars(metric)), metric.state_dict()) for metric in self._metrics]
        tally = Tally(self._metrics)
        try:
            listed.call("on_eval_begin", {"steps": length, "metrics": names})
            list(go_through(loader, self._evaluate_on, "eval", listed, tally, limit))
            listed.call("on_eval_end", logs := tally.totals())
        finally:
            tally.reset()
            for metric, (attributes, state) in zip(self._metrics, earlier, strict=True):
                vars(metric).update(attributes)
                metric.set_state_dict(state)
        return {name: logs[name] for name in names}

    def predict(
        self,
        test_data: Any,
        batch_size: int = 1,
        num_workers: int = 0,
        stack_outputs: bool = False,
        verbose: int = 1,
        callbacks: Callbacks = None,
    ) -> list[Any]:
        """Run the network on a data set or a `DataLoader`, with labels or without.

        Returns:
            For each of the network's outputs, an array for each batch; or with `stack_outputs`,
            one array for all samples.
        """
        loader, listed = (
            loader_of(test_data, batch_size, num_workers),
            _listed(callbacks, 2, verbose),
        )
        warn_if_unused(batch_size, loader)
        listed.attach(self, steps=length_of(loader), **self._params(verbose))
        batches, tally = [], Tally(())

        def run_batch(batch: Any) -> tuple[()]:
            batches.append(self.predict_batch(self._splitter.split(batch, has_labels=False)[0]))
            return ()

        listed.call("on_predict_begin", {"steps": length_of(loader)})
        list(go_through(loader, run_batch, "predict", listed, tally))
        listed.call("on_predict_end", tally.totals())
        outputs = list(zip(*batches, strict=True))
        return list(map(_joined, outputs)) if stack_outputs else outputs

    def train_batch(self, inputs: Any, labels: Any = None, update: bool = True) -> Any:
        """Train on one batch, and add it to the metrics.

        Args:
            inputs: An array, a list with one for each input, or a dict by argument.
            labels: An array, or a list of them.
            update: Whether to update the weights, or only to add up the gradients.

        Returns:
            A list of the losses. With metrics, a pair: that, and what each one's `update` returned.
        """
        self._require_training("train_batch")
        inputs = self._begin_batch(inputs, training=True)
        results = self._train_step(self._setup, inputs, as_fields(labels), bool(update))
        return self._reported(results)

    def eval_batch(self, inputs: Any, labels: Any = None) -> Any:
        """As `train_batch`, in evaluation mode. With no loss it returns the metrics' list alone."""
        inputs = self._begin_batch(inputs, training=False)
        return self._reported(self._eval_step(self._setup, inputs, as_fields(labels)))

    def predict_batch(self, inputs: Any) -> list[Any]:
        """The network's outputs for one batch, in evaluation mode, as a list of arrays."""
        outputs = self._predict_step(self.network, self._begin_batch(inputs, training=False))
        return list(map(_as_array, outputs))

    def save(self, path: str | os.PathLike[str], training: bool = True) -> None:
        """Write the weights to `path.pdparams`, and the optimizer's state to `path.pdopt`.

        Args:
            path: The files' name, without a suffix. `dpt.load` reads them too.
            training: If False, write a model for inference instead, as `dpt.jit.save` does. Its
                inputs are the Model's `inputs`, or else like the latest batch's, at any batch size.
        """
        if training:
            weights.save_state(self._setup, path)
        else:
            from dpt import jit  # few workers need it

            jit.save(self.network, path, self._specs("save"))

    def load(
        self,
        path: str | os.PathLike[str],
        skip_mismatch: bool = False,
        reset_optimizer: bool = False,
    ) -> None:
        """Read what `save` wrote. On an error, nothing changes.

        Args:
            path: The files' name.
            skip_mismatch: Whether weights that are missing or of another shape are only warned of.
            reset_optimizer: Whether to leave the optimizer as it is.
        """
        weights.load_state(self._setup, path, skip_mismatch, reset_optimizer)

    def summary(self, input_size: Any = None, dtype: Any = None) -> dict[str, int]:
        """`dpt.summary` of the network; by default for the Model's `inputs` or the latest batch."""
        return summary(self.network, input_size or self._specs("summary"), dtype)

    def _train_on(self, batch: Any, update: bool) -> list[Any]:
        """By way of `train_batch`, which a subclass may replace."""
        reported = self.train_batch(*self._splitter.split(batch, has_labels=True), update)
        return reported[0] if self._metrics else reported

    def _evaluate_on(self, batch: Any) -> list[Any]:
        reported = self.eval_batch(*self._splitter.split(batch, has_labels=True))
        return [] if self._setup.loss is None else reported[0] if self._metrics else reported

    def _update(self) -> None:
        self._update_step(self._setup)

    def _begin_batch(self, inputs: Any, training: bool) -> Inputs:
        if not in_dynamic_mode():
            raise RuntimeError("Model makes its own steps. Call dpt.disable_static() first.")
        if not training:
            self.network.eval()
        elif not self.network.training:  # otherwise a layer that the user froze stays so
            self.network.train()
        self._latest_inputs = dict(inputs) if isinstance(inputs, Mapping) else as_fields(inputs)
        return self._latest_inputs

    def _reported(self, results: steps.Results) -> Any:
        values = []
        for metric, computed in zip(self._metrics, results.computed, strict=True):
            if computed is None:
                computed = metric.compute(*results.outputs_and_labels)
            values.append(metric.update(*map(_as_array, as_fields(computed))))
        losses = [loss.numpy() for loss in results.losses]
        return (losses, values) if losses and values else losses or values

    def _require_training(self, action: str) -> None:
        if self.optimizer is None or self._setup.loss is None:
            raise RuntimeError(f"Call prepare(optimizer, loss) before {action}().")

    def _log_names(self) -> list[str]:
        return ["loss"] * (self._setup.loss is not None) + names_of(self._metrics)

    def _params(self, verbose: int, save_dir: object = None) -> dict[str, Any]:
        return {"verbose": verbose, "metrics": self._log_names(), "save_dir": save_dir}

    def _specs(self, action: str) -> list[InputSpec]:
        if self._input_specs:
            return list(self._input_specs)
        latest: Any = self._latest_inputs
        if not latest or not all(isinstance(x, Tensor | np.ndarray) for x in latest):
            raise ValueError(f"{action}() needs shapes: make it dpt.Model(network, inputs=[...]).")
        return [InputSpec([None, *x.shape[1:]], x.dtype) for x in latest]


def _listed(callbacks: Callbacks, log_freq: int, verbose: int) -> CallbackList:
    listed = CallbackList(callbacks)
    listed.ensure(ProgBarLogger(log_freq, verbose), first=True)
    return listed


def _limit(num_iters: int | None) -> int | None:
    return None if num_iters is None else at_least(1, "num_iters", num_iters)


def _as_array(item: Any) -> Any:
    return item.numpy() if isinstance(item, Tensor) else item


def _joined(batches: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.atleast_1d(batch) for batch in batches])


def _amp_of(configs: str | Mapping[str, Any] | None) -> tuple[GradScaler | None, str | None]:
    options = {"level": configs} if isinstance(configs, str) else dict(configs or {"level": "O0"})
    level, half = options.pop("level", "O1"), options.pop("dtype", "float16")
    if level not in ("O0", "O1"):
        raise ValueError(f"The level of mixed precision is 'O0' or 'O1', not {level!r}.")
    return (None, None) if level == "O0" else (GradScaler(**options), half)
