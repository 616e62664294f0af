"""The seeding of random number generators."""

from contextlib import nullcontext

import pytest
import torch

from lifelong.runtime.device import Runtime, get_generators, seed_generators


@pytest.fixture
def device():
    return Runtime.resolve().device


@pytest.mark.parametrize("should_raise", [False, True])
def test_seed_generators_on_exit_restores_caller_state(device, should_raise):
    torch.manual_seed(1)
    torch.rand(3, device=device)
    initial_states = [generator.get_state() for generator in get_generators(device)]
    with pytest.raises(KeyError) if should_raise else nullcontext(), seed_generators(7, device):
        torch.rand(5)
        torch.rand(5, device=device)
        if should_raise:
            raise KeyError
    torch.testing.assert_close([generator.get_state() for generator in get_generators(device)], initial_states)


def test_seed_generators_when_nested_continues_outer_sequence(device):
    generator = torch.Generator(device).manual_seed(7)
    with seed_generators(7, device):
        for _ in range(2):
            assert torch.equal(torch.rand(5, device=device), torch.rand(5, device=device, generator=generator))
            with seed_generators(8, device):
                torch.rand(5, device=device)


def test_seed_generators_under_no_grad_enables_gradients_until_exit(device):
    with torch.no_grad():
        with seed_generators(0, device):
            assert torch.is_grad_enabled()
        assert not torch.is_grad_enabled()
