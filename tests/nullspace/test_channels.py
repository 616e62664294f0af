"""The channel dependency analysis."""

import pytest
import torch

from lifelong.networks.architectures import ARCHITECTURES
from lifelong.nullspace.channels import find_channel_groups


@pytest.mark.parametrize(("name", "group_count"), [("cnn", 6), ("resnet18", 12), ("preact18", 12)])
def test_find_channel_groups_in_built_in_architecture_are_all_removable(name, group_count):
    groups = find_channel_groups(ARCHITECTURES[name]((3, 8, 8), 4), torch.zeros(2, 3, 8, 8))
    assert [group.is_removable for group in groups] == [True] * group_count


def test_find_channel_groups_with_branches_only_masks_only_inputs_of_branch_convolutions():
    body = ARCHITECTURES["released18"]((3, 8, 8), 4)
    groups = find_channel_groups(body, torch.zeros(2, 3, 8, 8), branches_only=True)
    convolutions = [name for name, module in body.named_modules() if isinstance(module, torch.nn.Conv2d)]
    assert [group.consumers for group in groups] == [[name] for name in convolutions if "branch" in name]
    assert [group.is_removable for group in groups] == [False, True] * 8
