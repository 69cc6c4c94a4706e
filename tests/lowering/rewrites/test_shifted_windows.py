import pytest

from rabbet import nn, xp
from tests.support import random
from tests.support.rewriting import rewritten


def shifted(mask_shape, bias_shape=(1, 3, 5, 5)):
    def attention(q, k, v):
        scores = (q * 0.5) @ k.mT + random(*bias_shape)
        masked = xp.reshape(scores, (2, 4, 3, 5, 5)) + random(*mask_shape, seed=1)
        return nn.softmax(xp.reshape(masked, (8, 3, 5, 5))) @ v

    return rewritten(attention, *(random(8, 3, 5, 6, seed=seed) for seed in range(3)))


def test_a_mask_for_each_window_becomes_that_of_further_heads():
    assert shifted((1, 4, 1, 5, 5)).node("attention").inputs[3].shape == (1, 12, 5, 5)


@pytest.mark.parametrize("shapes", [[(2, 4, 1, 5, 5)], [(1, 4, 1, 5, 5), (8, 3, 5, 5)]])
def test_what_differs_from_image_to_image_is_left_alone(shapes):
    assert "windows_as_heads" not in shifted(*shapes).rules
