import numpy as np
import pytest
from written_bundles import two_domain_feeds, two_domains


@pytest.fixture
def feeds(tmp_path):
    """Writes the bundle of two domains, and these feeds as in.npz."""
    two_domains(tmp_path)
    np.savez(tmp_path / "in.npz", **two_domain_feeds())
    return two_domain_feeds()
