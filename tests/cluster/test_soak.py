from soak import soak


def test_a_short_soak():
    assert all(mib < 64 and descriptors < 32 for mib, descriptors in soak(9))
