import pytest


@pytest.fixture(scope="module")
def guarded_ray():
    from greenroom.cluster.connection import connected

    with connected():
        yield
