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


def run(rank):
    values = array.array("f", [rank + 1.0] * 1000)
    with allfold.init(store, rank, 2) as world:
        world.all_reduce(values)
    return list(values)


store = Store()
with ThreadPoolExecutor(2) as pool:
    assert list(pool.map(run, range(2))) == [[3.0] * 1000] * 2
print(f"all-reduce from {allfold.__file__} is right")
