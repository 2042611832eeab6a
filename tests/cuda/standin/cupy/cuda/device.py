from cupy import _cards, _work, standin
from cupy.cuda import memory, runtime


class Device:
    def __init__(self, device=None):
        self.id = _cards.current() if device is None else int(device)
        self._outer = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        self._outer.append(_cards.current())
        return self.use()

    def __exit__(self, *args):
        _cards.choose(self._outer.pop())

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def use(self):
        _cards.choose(self.id)
        return self

    def synchronize(self):
        _work.synchronize_all()

    @property
    def compute_capability(self):
        return "{major}{minor}".format(**runtime.getDeviceProperties(self.id))

    @property
    def attributes(self):
        card = runtime.getDeviceProperties(self.id)
        names = ("multiProcessorCount", "maxThreadsPerBlock", "warpSize")
        return {name[0].upper() + name[1:]: card[name] for name in names}

    @property
    def mem_info(self):
        return memory._unclaimed(_cards.checked(self.id)), standin.card_bytes()
