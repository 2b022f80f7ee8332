"""`ipujax.jit` is `jax.jit` around one primitive that holds the traced function."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp

from ipujax.graph import compat
from ipujax.graph.constraints import constrained
from ipujax.numerics.recording import Recording
from ipujax.options import Options, Transform, shows_options
from ipujax.report import require_fit
from ipujax.runtime import Mode
from ipujax.runtime.strict.emulation import ChipState, emulate
from ipujax.transforms import annotations, nnx
from ipujax.transforms.checks import require_arrays, require_callable, require_key
from ipujax.transforms.function import CLOSED_OVER, IS_INSIDE_JIT, Function, leaf_names
from ipujax.transforms.primitive import Call
from ipujax.transforms.watching import recorded

Numbers = int | Sequence[int] | None
Names = str | Iterable[str] | None


# These go to `jax.jit`. The last three do not change the plan.
_JAX_OPTIONS = (
    "static_argnums",
    "static_argnames",
    "donate_argnums",
    "donate_argnames",
    "in_shardings",
    "out_shardings",
    "keep_unused",
    "inline",
    "compiler_options",
)


@overload
def jit(fn: Callable[..., Any], /, *, host_argnums: Numbers = None, **options: Any) -> "Jitted": ...
@overload
def jit(*, host_argnums: Numbers = None, **options: Any) -> Callable[[Callable[..., Any]], "Jitted"]: ...
@shows_options(Transform.JIT)
def jit(fn: Callable[..., Any] | None = None, /, *, host_argnums: Numbers = None, **options: Any) -> Any:
    """Run a function on a virtual IPU, within each tile's memory, with `jax.jit`'s results up to rounding.

    >>> step = ipujax.jit(train_step, system="bow", donate_argnums=0)
    >>> state, loss = step(state, batch)
    >>> print(step.report(state, batch))

    It takes `jax.jit`'s static and donated arguments, and replaces `nnx.jit` too. A call that does not
    fit raises `OutOfTileMemory` before anything runs. `rounding_key=key` in a call rounds float16
    stochastically. `host_argnums` are streamed from the host at each call, and docs/reference.md has
    the other options.
    """
    if fn is None:
        return lambda fn: jit(fn, host_argnums=host_argnums, **options)
    require_callable("fn", fn)
    for_jax = {name: options.pop(name) for name in _JAX_OPTIONS if name in options}
    for_jax |= {name: _as_tuple(v) for name, v in for_jax.items() if "_arg" in name and v is not None}
    return Jitted(fn, Options.checked(Transform.JIT, options), for_jax, host_argnums)


class Jitted(Function):
    """This is the function that `ipujax.jit` returns. It can also `emulate` a call."""

    def __init__(
        self, fn: Callable[..., Any], options: Options, for_jax: dict[str, Any], from_host: Numbers
    ) -> None:
        self._fn = fn
        self._for_jax = for_jax
        self._prepare = functools.partial(
            _preparer, like=fn, options=options, for_jax=for_jax, from_host=from_host
        )
        self._takes_objects = self._changes_states = False
        super().__init__(self._compile(fn), fn)

    def _compile(self, fn: Callable[..., Any]) -> Any:
        prepare = self._prepare(fn)

        @functools.wraps(self._fn, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            call, operands, rounding_key, results = prepare(*args, **kwargs)
            return results.unflatten(call.bind(operands, rounding_key))

        return annotations.ShardingJit(traced, **self._for_jax)

    @functools.cached_property
    def _stateful(self) -> Any:
        return self._compile(nnx.purified(self._fn))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._changes_states or (self._takes_objects and nnx.holds_objects((args, kwargs)))):
            try:
                return self._compiled(*args, **kwargs)
            except (nnx.HasObjects, TypeError) as error:  # objects that are not pytrees fail before tracing
                self._takes_objects = nnx.holds_objects((args, kwargs))
                self._changes_states = isinstance(error, nnx.HasObjects) and not self._takes_objects
                if not (self._takes_objects or self._changes_states):
                    raise
        return nnx.on_state(self._stateful, args, kwargs, write_back=True)

    def clear_cache(self) -> None:
        self._compiled = self._compile(self._fn)  # the inner jit holds a trace too
        for name in "_stateful", "_recorder", "_stateful_recorder":
            vars(self).pop(name, None)

    def emulate(self, /, *args: Any, **kwargs: Any) -> Iterator[ChipState]:
        """Run a call strictly, and yield the state of the tiles after each superstep.

        >>> for state in step.emulate(x, w):
        ...     print(state.name, state.received_bytes.max(), state.blocks(0, 7)["w"].shape)
        """
        bound = nnx.inspected(self._prepare(self._fn), self._prepare(nnx.purified(self._fn)), args, kwargs)
        require_arrays("emulate", bound.operands)
        plan = bound.call.plan
        require_fit(plan)
        mode = Mode.of(bound.call.options.replace(execution="strict"), bound.rounding_key)
        return emulate(plan, list(map(jnp.asarray, bound.operands)), mode)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return nnx.inspected(self._compiled.trace, self._stateful.trace, args, kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        def without_objects(*args: Any, **kwargs: Any) -> Any:
            _, results = self._stateful.eval_shape(*args, **kwargs)
            return results

        return nnx.inspected(self._compiled.eval_shape, without_objects, args, kwargs)

    def _record(self, /, *args: Any, **kwargs: Any) -> Recording:
        return nnx.inspected(self._recorder, self._stateful_recorder, args, kwargs)

    @functools.cached_property
    def _stateful_recorder(self) -> Any:
        return self._stateful.around(recorded)


class _Prepared(NamedTuple):
    call: Call
    operands: list[Any]
    rounding_key: jax.Array | None
    results: Any  # their tree


def _preparer(
    fn: Callable[..., Any],
    like: Callable[..., Any],
    options: Options,
    for_jax: dict[str, Any],
    from_host: Numbers,
) -> Callable[..., _Prepared]:
    """Make a function that takes `fn`'s arguments, and traces it."""
    parameters = _Parameters.of(like)
    donates = parameters.chooser(for_jax.get("donate_argnums"), for_jax.get("donate_argnames"))
    streams = parameters.chooser(from_host, None)
    is_static = parameters.chooser(for_jax.get("static_argnums"), for_jax.get("static_argnames"))
    is_pure = fn is not like
    fn = functools.wraps(like, updated=())(fn) if is_pure else nnx.watched(fn, "Param", nnx.HasObjects)
    # An inner jit traces once for each signature, and names the user's arguments in JAX's errors.
    inner = jax.jit(fn, **{name: value for name, value in for_jax.items() if name.startswith("static")})

    def prepare(*args: Any, rounding_key: jax.Array | None = None, **kwargs: Any) -> _Prepared:
        require_key("rounding_key", rounding_key)
        if max(_as_tuple(from_host), default=-1) >= len(args) + len(kwargs):
            raise ValueError(
                f"host_argnums={from_host}, but the call has {len(args) + len(kwargs)} arguments"
            )
        given = {
            key: value for key, value in (*enumerate(args), *kwargs.items()) if not is_static(key, len(args))
        }
        if not is_pure and nnx.holds_objects(list(given.values())):
            raise nnx.HasObjects
        leaves, tree = jax.tree.flatten(list(given.values()))
        constraints = annotations.of_arguments(list(given.values()), for_jax.get("in_shardings"))

        def flat(*leaves: Any) -> Any:
            now = dict(zip(given, tree.unflatten(map(constrained, leaves, constraints))))
            positional = (now.get(index, value) for index, value in enumerate(args))
            results = inner(*positional, **{key: now.get(key, value) for key, value in kwargs.items()})
            if not is_pure and nnx.holds_objects(results):
                raise nnx.HasObjects
            return annotations.constrained_results(results, for_jax.get("out_shardings"))

        with jax.disable_jit(False), contextlib.ExitStack() as stack:
            stack.callback(IS_INSIDE_JIT.reset, IS_INSIDE_JIT.set(True))
            jaxpr, closed_over, results = compat.closure_converted(flat, *leaves)
        named = [
            (key, name) for key, value in given.items() for name in leaf_names(value, parameters.name(key))
        ]
        donated, streamed = (
            frozenset(len(closed_over) + i for i, (key, _) in enumerate(named) if chosen(key, len(args)))
            for chosen in (donates, streams)
        )
        names = [CLOSED_OVER] * len(closed_over) + [name for _, name in named]
        call = Call(options, jaxpr, names, donated, streamed)
        return _Prepared(call, [*closed_over, *leaves], rounding_key, results)

    return prepare


class _Parameters(NamedTuple):
    positional: tuple[str, ...]

    @staticmethod
    def of(fn: Callable[..., Any]) -> "_Parameters":
        try:
            every = inspect.signature(fn).parameters.values()
        except (TypeError, ValueError):
            every = ()
        return _Parameters(
            tuple(p.name for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        )

    def name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return self.positional[key] if key < len(self.positional) else f"args/{key}"

    def chooser(self, numbers: Numbers, names: Names) -> Callable[[int | str, int], bool]:
        """Make a test of whether an argument is among these. As in `jax.jit`, numbers imply names."""
        chosen = {*_as_tuple(numbers), *_as_tuple(names)}
        if numbers is None or names is None:
            chosen.update(*(pair for pair in enumerate(self.positional) if chosen.intersection(pair)))
        return lambda key, count: key in chosen or (isinstance(key, int) and key - count in chosen)


def _as_tuple(given: Any) -> tuple[Any, ...]:
    return () if given is None else (given,) if isinstance(given, int | str) else tuple(given)
