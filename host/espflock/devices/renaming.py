"""Gives the firmware's internal variables names that MicroPython has built in, since those take no heap.

A name is internal if only one module uses it, or only those that load stages. Functions and classes keep
theirs, for tracebacks.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

_LOADING = ("flock.stages.", "flock.modes.tensor_")
_RUNNING = ("flock.stages.records", "flock.stages.flash")  # of those
# Stock images have these, in the core or in a standard module. One that is missing costs what any name does.
_BUILT_IN = """
    ArithmeticError AssertionError BaseException EOFError GeneratorExit IndentationError LookupError NameError
    NoneType OverflowError SyntaxError SystemExit ZeroDivisionError UnicodeError StopAsyncIteration builtins
    bytecode chr classmethod dir eval exec format globals hash isalpha isdigit isspace issubclass isupper
    locals lstrip main oct ord pow rfind rindex round rstrip sep staticmethod throw upper closure generator
    iterator bound_method frozenset complex real imag property getter setter deleter fromkeys difference
    difference_update intersection intersection_update isdisjoint issubset issuperset symmetric_difference
    symmetric_difference_update union center partition rpartition splitlines fromhex errorcode EPERM EIO EBADF
    EAGAIN ENOMEM EACCES EEXIST ENODEV EISDIR EINVAL EOPNOTSUPP EADDRINUSE ECONNABORTED ECONNRESET ENOBUFS
    ENOTCONN ETIMEDOUT ECONNREFUSED EHOSTUNREACH EALREADY EINPROGRESS acos acosh asin asinh atan atan2 atanh
    ceil copysign cos cosh degrees erf erfc exp expm1 fabs floor fmod frexp gamma isinf isnan lgamma log10
    log2 modf pi radians sin sinh sqrt tan tanh trunc isclose factorial namedtuple OrderedDict deque popleft
    appendleft heap_lock heap_unlock mem_info qstr_info opt_level stack_use kbd_intr schedule isenabled
    ARRAY BFINT8 BFINT16 BFINT32 BFUINT8 BFUINT16 BFUINT32 BF_LEN BF_POS BIG_ENDIAN FLOAT32 FLOAT64 INT8 INT16
    INT32 INT64 LITTLE_ENDIAN NATIVE PTR UINT8 UINT16 UINT32 UINT64 VOID bytes_at sizeof heapify heappop
    heappush getrandbits randint randrange uniform cmath phase polar rect gmtime localtime mktime ticks_cpu
""".split()  # noqa: SIM905


def replacements(
    texts: Mapping[str, str], names: Mapping[str, Collection[str]], public: Collection[str]
) -> dict[str, str]:
    """By module, `texts` has the source, and `names` has those that the compiled module brings."""
    trees = [ast.parse(text) for text in texts.values()]
    users: dict[str, set[str]] = defaultdict(set)
    for module, own in names.items():
        for name in own:
            users[name].add("loading" if module.startswith(_LOADING) and module not in _RUNNING else module)
    defined = {name for tree in trees for name in _variables(tree) if not name.startswith("__")}
    fixed = {name for tree in trees for name in _fixed(tree)}
    fixed |= {part for module in texts for part in module.split(".")}
    internal = [name for name in defined - fixed if len(users[name]) == 1 and users[name].isdisjoint(public)]
    fields = (value for tree in trees for node in ast.walk(tree) for _, value in ast.iter_fields(node))
    words = {value for value in fields if isinstance(value, str)}
    free = (name for name in _BUILT_IN if name not in words)
    return dict(zip(sorted(internal, key=lambda name: (-len(name), name)), free, strict=False))


def _variables(tree: ast.Module) -> Iterator[str]:
    """Its globals, the fields of its classes, and the attributes that it gives to `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
        for statement in node.body if isinstance(node, ast.Module | ast.ClassDef) else ():
            match statement:
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    yield name


def _fixed(tree: ast.Module) -> Iterator[str]:
    """Names of functions and keywords, those in strings, and those of the interpreter's own modules."""
    foreign = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    waiting = list[ast.AST](tree.body)
    while waiting:
        match node := waiting.pop():
            case ast.FunctionDef(name) | ast.keyword(str(name)) | ast.Constant(str(name)):
                yield name
            case ast.Attribute(holder, name) if ast.unparse(holder).split(".")[0] in foreign:
                yield name
            case ast.Call(ast.Attribute(attr=name)):  # perhaps a method of one of their objects
                yield name
            case ast.ImportFrom(str(module), aliases) if not module.startswith("flock"):
                yield from (alias.name for alias in aliases)
        types = (getattr(node, "annotation", None), getattr(node, "returns", None))  # compile to nothing
        waiting += (child for child in ast.iter_child_nodes(node) if child not in types)
    yield from foreign
