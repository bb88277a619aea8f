"""Finds the public API in the code: exported names, their members, and the records they return."""

import ast
import dataclasses
import enum
import inspect
import textwrap
import typing

import jaxdl
import jaxdl.sklearn
from jaxdl.gradcheck.options import Options

# Not public, though exported classes return or extend them. Only their dataclass fields are, as
# options of the exported subclasses, and calling an instance.
INTERNAL_CLASSES = {
    *("BuiltIn", "Loss", "Plan", "Recurrent", "Weighted"),
    *("Strategy", "TableStream", "TrainState", "Packed"),
    *("Categorical", "Dated", "Numeric"),
    *("Counted", "Encoder", "Partitioning", "Placement", "Pruned", "BuiltInMetric"),
    *("ArrowStream", "Frame", "_Default"),
}
INTERNAL_MEMBERS = {
    *("Run.train_state", "Run.pending", "Run.returned", "History.epoch_rows"),
    *("Run.choice", "Run.update_scales", "Run.entry", "Run.watched", "Run.scale_updates"),
    *("History.last_entry_step", "History.latest", "History.streak", "StepInfo.sums"),
    *("Run.call", "History.add_steps", "ScoreLog.steps_until_needed", "CSVLog.steps_until_needed"),
    *("Throughput.steps_until_needed", "PeriodicEvaluation.steps_until_needed"),
    *("EarlyStopping.steps_until_needed",),
    *("Run.options", "Run.evaluations", "Run.final_step", "Run.is_interrupted"),
    *("History.add_step", "History.add_epoch", "History.loss_at", "History.step_rows"),
    *("History.means", "History.join", "History.restore"),
    *("Vectorizer.schema", "Vectorizer.learnt", "Vectorizer.of", "Vectorizer.requests"),
    *("MemoryStorage.tables",),
    *("Cross.column", "Window.clock", "Window.places"),
    *("Graph.plan", "Trainer.placement"),
    *("Checkpoints.claimed", "Checkpoints.refuse", "Checkpoints.resume", "Checkpoints.sign"),
    *("MultiDataSet.__iter__", "Adaptive.band", "TargetSparsity.band"),
    *("Clipping.__call__", "ThresholdSharing.algorithm", "ThresholdSharing.describe"),
}
# Users get these and never make them, so their constructors are not public.
RECORDS = {
    *("Curve", "Evaluation", "FitResult", "Run", "StepTrace", "UnseenValues"),
    *("Failure", "LeafReport", "PrecisionDrop", "Report"),
    *("BatchNormResult", "Explanation", "KernelCall", "Message", "SharingFigures"),
    "ThresholdContext",
    *("Finding", "RunInfo", "StoredRun", "Summary"),
}
PROTOCOLS = {"__bool__", "__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
RETURNED = "returned"


def _exports(module):
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.casefold)}


MODULES = [jaxdl, *filter(inspect.ismodule, _exports(jaxdl).values()), jaxdl.sklearn]
# By identity. What two modules export goes by the first one's name.
_NAMES = {
    id(value): f"{module.__name__}.{name}"
    for module in reversed(MODULES)
    for name, value in _exports(module).items()
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """`signature` has no annotations, and is empty for what is not called."""

    name: str
    signature: str = ""
    doc: str = ""
    bases: tuple[str, ...] = ()
    members: tuple["Entry", ...] = ()


def sections():
    """The entries by module. The last section has the records that no module exports."""
    finder = _Finder()
    found = {module.__name__: list(finder.exports(module)) for module in MODULES}
    found["jaxdl"].append(Entry("__version__", doc="The release, as text."))
    found["jaxdl.gradcheck"].append(_checker_options())
    # Describing a record can lead to further ones, which this loop then reaches too.
    records = [finder.record(cls) for cls in finder.returned]
    return found | {RETURNED: sorted(records, key=lambda entry: entry.name)}


def _checker_options():
    options = [
        option.replace(default=...) if option.default is option.empty else option
        for option in inspect.signature(Options).parameters.values()
    ]
    doc = "The options of every check. Those shown as `...` have a default that suits the `dtype`."
    return Entry("**options", _format(options), doc)


class _Finder:
    """Describes functions and classes, and notes the unexported classes that they return."""

    def __init__(self):
        self.returned = []

    def exports(self, module):
        for name, value in _exports(module).items():
            if _NAMES[id(value)] != f"{module.__name__}.{name}":
                yield Entry(name, doc=f"The same as `{_NAMES[id(value)]}`.")
            elif inspect.isclass(value):
                yield dataclasses.replace(self.record(value), signature=_constructor(value))
            elif not inspect.ismodule(value):
                yield self.function(name, value)

    def function(self, name, function, bound=False):
        signature = inspect.signature(function)
        self.follow(signature.return_annotation)
        parameters = list(signature.parameters.values())[bound:]
        return Entry(name, _format(parameters), _summary(function))

    def record(self, cls):
        public = [b for b in cls.__mro__[1:] if id(b) in _NAMES or _is_standard(b)]
        bases = [b for b in public if not any(b in other.__mro__[1:] for other in public)]
        members = [self.member(cls, name) for name in _member_names(cls, bases)]
        shown = tuple(_NAMES.get(id(base), base.__name__) for base in bases)
        return Entry(cls.__name__, "", _summary(cls), shown, tuple(members))

    def member(self, cls, name):
        value = inspect.getattr_static(cls, name, None)
        if isinstance(value, classmethod | staticmethod):
            found = self.function(name, getattr(cls, name))
            return dataclasses.replace(found, doc=f"{found.doc} Call it on the class.")
        if inspect.isfunction(value) and name not in _field_names(cls):
            return self.function(name, value, bound=True)
        if getter := getattr(value, "fget", None) or getattr(value, "func", None):
            return dataclasses.replace(self.function(name, getter), signature="")
        for owner in cls.__mro__:
            self.follow(inspect.get_annotations(owner).get(name))
        return Entry(name)

    def follow(self, annotation):
        for argument in typing.get_args(annotation):
            self.follow(argument)
        known = id(annotation) in _NAMES or annotation in self.returned
        if not known and _is_ours(annotation) and not _is_internal(annotation):
            self.returned.append(annotation)


def _constructor(cls):
    if cls.__name__ in RECORDS or typing.Protocol in cls.__bases__ or issubclass(cls, Exception):
        return ""
    return _format(inspect.signature(cls).parameters.values())


def _is_ours(value):
    return inspect.isclass(value) and value.__module__.partition(".")[0] == "jaxdl"


def _is_standard(cls):
    return issubclass(cls, BaseException) or cls.__name__ in ("Mapping", "tuple")


def _is_internal(cls):
    return cls.__name__ in INTERNAL_CLASSES and id(cls) not in _NAMES


def _field_names(cls):
    return (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )


def _member_names(cls, bases):
    """What `cls` offers beyond its public `bases`."""
    inherited = {name for base in bases for owner in base.__mro__ for name in _declared(owner)}
    plumbing = {n for owner in cls.__mro__ if _is_internal(owner) for n in _declared(owner)}
    hidden = inherited | (plumbing - {*_field_names(cls), "__call__"})
    owners = filter(_is_ours, reversed(cls.__mro__))
    return [
        name
        for name in dict.fromkeys(name for owner in owners for name in _declared(owner))
        if name not in hidden and f"{cls.__name__}.{name}" not in INTERNAL_MEMBERS
    ]


def _declared(cls):
    """The public names that the class's source defines, in its body or as `self.name = ...`."""
    if not _is_ours(cls):
        return dir(cls)
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    names = []
    for statement in definition.body:
        if isinstance(statement, ast.FunctionDef):
            names.append(statement.name)
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.append(name)
                case ast.Name(name, ast.Store()) if not isinstance(statement, ast.FunctionDef):
                    names.append(name)
    return [name for name in names if name in PROTOCOLS or not name.startswith("_")]


def _summary(value):
    """The docstring's first paragraph. What a dataclass or a foreign base supplies is none."""
    doc = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    first = " ".join(inspect.cleandoc(doc or "").partition("\n\n")[0].split())
    return "" if first.startswith(f"{value.__name__}(") else first


def _format(parameters):
    plain = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Text(p.default))
        for p in parameters
    ]
    return str(inspect.Signature(plain))


class _Text:
    """Shows a default as an expression that no version of Python or JAX changes."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        value = self.value
        if value is ...:
            return "..."
        if isinstance(value, enum.Enum):
            return value.name
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            given = [f.name for f in fields if getattr(value, f.name) != f.default]
            options = ", ".join(f"{name}={_Text(getattr(value, name))}" for name in given)
            return f"{type(value).__name__}({options})"
        if callable(value):
            return value.__name__
        return repr(value)
