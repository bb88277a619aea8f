import itertools
import threading

import pytest

from jaxdl.data.batching import prefetch


def test_prefetch_keeps_the_order_and_passes_errors_on_as_themselves():
    def items():
        yield from range(5)
        raise KeyError("disk")

    ahead = prefetch(items())
    assert list(itertools.islice(ahead, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError, match="disk"):
        next(ahead)


def test_prefetch_works_ahead_and_stops_when_abandoned():
    producers, third = set(), threading.Event()

    def items():
        for n in itertools.count():
            producers.add(threading.current_thread())
            if n == 2:
                third.set()
            yield n

    ahead = prefetch(items())
    next(ahead)
    assert third.wait(30)
    ahead.close()
    (producer,) = producers
    producer.join(30)
    assert not producer.is_alive()
