"""Operator counts are exact, so unlike the benchmark's times they can be held to a limit."""

import pytest

from benchmarks import host_cost


@pytest.mark.slow
@pytest.mark.parametrize("name", host_cost.WORKS)
def test_a_step_launches_at_most_5_percent_more_operators_than_the_stock_model(name):
    relit, stock = host_cost.operators(name)
    assert relit["_flash_attention_forward"] == relit["_flash_attention_backward"] == 6
    assert relit.total() <= 1.05 * stock.total(), f"relit adds {dict(relit - stock)}"
