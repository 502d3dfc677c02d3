"""Ordinary Python travels, from a script with a guard, a script with none, and a notebook."""

import sys
import textwrap

import pytest

DEFINITIONS = """
import abc, collections, contextlib, copyreg, ctypes, dataclasses, enum, functools, typing
import xml.dom.minidom
import roving

UNSET = object()
def has_default(option=UNSET, *, keyword=UNSET): return option is UNSET, keyword is UNSET

@functools.cache
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.singledispatch
def kind(value): return "other"
@kind.register
def _(value: int): return "int"

@contextlib.contextmanager
def managed(): yield "inside"

class Positive:
    def __set_name__(self, owner, name): self.name = f"_{name}"
    def __get__(self, instance, owner): return getattr(instance, self.name, self)
    def __set__(self, instance, value): setattr(instance, self.name, abs(value))

class loud(property):
    def __get__(self, instance, owner=None): return super().__get__(instance, owner).upper()

class Shape(abc.ABC):
    registry = {}
    def __init_subclass__(cls, *, key):
        Shape.registry[key] = cls
    @abc.abstractmethod
    def area(self): ...

class Square(Shape, key="square"):
    side = Positive()
    def __init__(self, side):
        super().__init__()
        self.side = side
    def area(self): return self.side ** 2
    @functools.cached_property
    def double(self): return 2 * self.side
    @functools.lru_cache(2)
    def cached(self): return self.__hidden()
    def __hidden(self): return "hidden"
    @loud
    def name(self): return "square"
    @classmethod
    def unit(cls): return cls(1)
    @staticmethod
    def corners(): return 4
    @functools.singledispatchmethod
    def take(self, value): return "other"
    @take.register
    def _(self, value: str): return "text"
    take_text = functools.partialmethod(take, "")

class Counting(type):
    made = 0
    def __new__(meta, name, bases, body, flavour):
        Counting.made += 1
        return super().__new__(meta, name, bases, body | {"size": len(body["fields"])})
    def describe(cls): return cls.size
class Record(metaclass=Counting, flavour=1):
    fields = "a", "b"

class Slotted:
    __slots__ = ("x", "__y")

@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Point:
    x: int
    tags: list = dataclasses.field(default_factory=list)

class Planet(enum.Enum):
    EARTH = 6, 2
    HOME = 6, 2
    def __init__(self, mass, radius): self.density = mass / radius
    @classmethod
    def _missing_(cls, value): return cls.EARTH
class Access(enum.IntFlag):
    READ = enum.auto()
    WRITE = enum.auto()
class Colour(str, enum.Enum):
    RED = "red"

T = typing.TypeVar("T")
UserId = typing.NewType("UserId", int)
class Box(typing.Generic[T]):
    item: "Point"
class Pair(typing.NamedTuple):
    left: int
    right: typing.Optional["Pair"] = None
Old = collections.namedtuple("Old", "a b")
class Movie(typing.TypedDict):
    title: str
@typing.runtime_checkable
class HasArea(typing.Protocol):
    def area(self): ...
class Packed(ctypes.Structure):
    _fields_ = [("a", ctypes.c_int), ("b", ctypes.c_double * 2)]
class Refused(Exception):
    def __init__(self, code, *, why): super().__init__(f"{code} {why}")

class Maker(type):
    def __new__(meta, name, base): return super().__new__(meta, name, (base,), {})
    def __init__(cls, name, base): pass
def make(name): return Maker(name, list)
copyreg.pickle(Maker, lambda cls: (make, (cls.__name__,)))
class Token:
    def __reduce__(self): raise TypeError
copyreg.pickle(Token, lambda token: (str, ("reduced",)))

def raises(function):
    try:
        function()
    except Exception as error:
        return type(error).__name__

def everything(square, point, planet):
    with managed() as inside:
        return [
            has_default(), fibonacci(60), fibonacci.cache_info().maxsize, kind(1), kind(""), inside,
            square.area(), square.double, square.cached(), square.name, Square.unit().side,
            Square.corners(), square.take(""), square.take(0), square.take_text(), raises(Shape),
            Shape.registry == {"square": Square}, isinstance(square, HasArea),
            Record.describe(), Counting.made, raises(lambda: setattr(Slotted(), "z", 1)),
            point, point < Point(9), dataclasses.asdict(Point(1)), dataclasses.replace(point, x=5),
            planet, planet.density, Planet.HOME is planet, Planet(0), list(Planet), ~Access.READ,
            Colour("red").upper(), UserId(3), Box[int]().__orig_class__.__args__,
            typing.get_type_hints(Box), Pair(1)._replace(left=2), Old(1, 2), Movie(title="t"),
            Packed(1, (2, 3)).b[1], type(make("Made")()).__name__,
            xml.dom.minidom.parseString("<a/>").firstChild.tagName,
        ]

def refuse(): raise Refused(1, why="no")
def made(): return make("Made")([1]), Token()

def main():
    arguments = Square(-3), Point(2), Planet.EARTH
    expected = everything(*arguments)
    with roving.Pool(1) as pool:
        for _ in range(2):
            got = pool.apply(everything, (Square(-3), *arguments[1:]))
            print([pair for pair in zip(got, expected) if pair[0] != pair[1]])
        print(pool.apply(lambda option=UNSET: option is UNSET), pool.apply(fibonacci, (9,)))
        print(raises(lambda: pool.apply(refuse)), pool.apply(made))
"""


@pytest.mark.parametrize(
    ("ending", "interactive"),
    [("if __name__ == '__main__': main()", False), ("main()", False), ("main()", True)],
    ids=["guarded", "unguarded", "notebook"],
)
def test_functions_classes_and_descriptors_behave_as_in_the_driver(scripts, ending, interactive):
    output = scripts.output(DEFINITIONS + ending, interactive=interactive)
    assert output == "[]\n[]\nTrue 34\nRefused ([1], 'reduced')"


def test_a_named_function_keeps_its_state_in_a_worker_from_task_to_task(scripts):
    source = """
        import functools, roving
        @functools.cache
        def cached(x): return x
        def count(_, calls=[]):
            cached(0), calls.append(0)
            return len(calls), cached.cache_info().hits
        with roving.Pool(1) as pool:
            print([pool.apply(count, (0,)) for _ in range(3)])
    """
    assert scripts.output(source, interactive=True) == "[(1, 0), (2, 1), (3, 2)]"


def test_what_a_library_helps_to_define_is_defined_again_and_registered(scripts, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    library = """
        import threading
        TABLE = {}
        def register(function):
            TABLE[function.__name__] = function
            return function
        def patch(path): open(path, "a").write("sent")
        class Model:
            def __init_subclass__(cls):
                cls.columns = (name for name in cls.__annotations__)
    """
    (packages / "framework.py").write_text(textwrap.dedent(library))
    source = """
        import sys; sys.path.append("site-packages")
        import framework, roving
        SCALE = 1
        framework.patch("requests")
        @framework.register
        def scaled(x): return SCALE * x
        class Base(framework.Model):
            key: int
        class Row(Base):
            name: str
            limit = 1
        def work(): return framework.TABLE["scaled"](2), list(Row.columns), Row.limit
        if __name__ == "__main__":
            SCALE = Row.limit = 10
            with roving.Pool(1) as pool:
                print(pool.apply(work))
    """
    assert scripts.output(source) == "(20, ['name'], 10)"
    assert (tmp_path / "requests").read_text() == "sent"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
@pytest.mark.parametrize("interactive", [False, True])
def test_annotations_may_name_what_only_a_type_checker_imports(scripts, interactive):
    source = """
        import dataclasses, typing, roving
        if typing.TYPE_CHECKING:
            from decimal import Decimal
        LIMIT: Decimal = 2
        @dataclasses.dataclass
        class Order:
            count: int
            price: Decimal = 3
            def total(self, extra: Decimal) -> Decimal: return self.count * self.price + extra
        class Pair(typing.NamedTuple):
            left: Decimal
        def work(order: Order, extra: Decimal = 1) -> Decimal:
            fields = [field.name for field in dataclasses.fields(order)]
            return order.total(extra) * LIMIT, fields, Order.__annotations__["count"], Pair(1)
        with roving.Pool(1) as pool:
            print(*pool.apply(work, (Order(2),)))
    """
    expected = "14 ['count', 'price'] <class 'int'> Pair(left=1)"
    assert scripts.output(source, interactive=interactive) == expected
