"""All-reduces between two threads, with the installed package and nothing else."""

import array
import queue
from concurrent.futures import ThreadPoolExecutor

import allfold


class Store:
    def __init__(self):
        self.values = queue.Queue()

    def set(self, key, value):
        self.values.put(value)

    def get(self, key):
        value = self.values.get(timeout=100)
        self.values.put(value)
        return value


class Floats(array.array):
    @property
    def __array_interface__(self):
        address, length = self.buffer_info()
        return {"version": 3, "typestr": "<f4", "shape": (length,), "data": (address, False)}


def run(rank):
    values = Floats("f", [rank + 1.0] * 1000)
    with allfold.init(store, rank, 2) as world:
        world.all_reduce(values)
    return list(values)


store = Store()
with ThreadPoolExecutor(2) as pool:
    assert list(pool.map(run, range(2))) == [[3.0] * 1000] * 2
print(f"all-reduce from {allfold.__file__} is right")
