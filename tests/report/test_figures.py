import itertools
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.report.curves import Line, Panel, render_figure
from fedloom.report.grid import grid_figure
from tests.report.factories import make_result, make_round_result
from tests.report.html_page import HTML_INJECTION


def find_elements(element, tag):
    return list(element.iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def parse_panels(svg):
    return {find_elements(panel, "text")[0].text: panel for panel in find_elements(ElementTree.fromstring(svg), "g")}


def parse_points(shape):
    return [tuple(map(float, point.split(","))) for point in shape.get("points").split()]


def make_runs(axes):
    result = make_result([make_round_result(1, accuracy=0.2), make_round_result(2, accuracy=0.8)])
    return [(dict(zip(axes, values, strict=True)), result) for values in itertools.product(*axes.values())]


def test_the_papers_grid_has_a_panel_for_each_dataset_and_beta_and_a_line_for_each_alpha():
    axes = {
        "pool.alpha": [0.2, 0.0, 0.05],
        "seed": [1, 2],
        "data.beta": [1.0, 0.2],
        "data.dataset": ["mnist", "cifar10"],
    }
    svg = grid_figure(make_runs(axes))
    assert list(parse_panels(svg)) == ["mnist, β = 0.2", "mnist, β = 1", "cifar10, β = 0.2", "cifar10, β = 1"]
    assert {len(find_elements(panel, "polyline")) for panel in parse_panels(svg).values()} == {3}
    assert [text.text for text in find_elements(ElementTree.fromstring(svg), "text")[:3]] == [
        "α = 0",
        "α = 0.05",
        "α = 0.2",
    ]
    assert grid_figure(make_runs(axes), "weight_divergence") is None


def test_unlabelled_pools_are_dashed_in_the_colour_of_their_alpha():
    [panel] = parse_panels(grid_figure(make_runs({"pool.alpha": [0.05, 0.2], "pool.labels": [False, True]}))).values()
    lines = find_elements(panel, "polyline")
    assert [line.get("stroke-dasharray") for line in lines] == ["none", "6 4"] * 2
    assert lines[0].get("stroke") == lines[1].get("stroke") != lines[2].get("stroke")


def test_a_line_is_the_mean_over_seeds_and_its_band_their_range():
    seeds = [
        ({"seed": seed}, make_result([make_round_result(1, accuracy=accuracy)]))
        for seed, accuracy in enumerate([0.0, 0.0, 0.0, 1.0])
    ]
    [panel] = parse_panels(grid_figure(seeds)).values()
    [(_, mean)] = parse_points(*find_elements(panel, "polyline"))
    [(_, top), (_, bottom)] = parse_points(*find_elements(panel, "polygon"))
    assert (bottom - mean) / (bottom - top) == pytest.approx(0.25, abs=0.001)


def test_a_figure_is_valid_xml_with_any_label_text():
    svg = ElementTree.fromstring(grid_figure(make_runs({"method": [HTML_INJECTION, "a\0&b"]})))
    assert not find_elements(svg, "script")
    assert "method = a &b" in [text.text for text in find_elements(svg, "text")]


@settings(derandomize=True, deadline=None, database=None)
@given(st.data(), st.booleans())
def test_every_point_lies_inside_its_panel(data, as_percent):
    values = st.floats(0, 1) if as_percent else st.floats(min_value=0) | st.none() | st.just(float("nan"))
    samples = [(1, data.draw(st.floats(0, 1))), *data.draw(st.lists(st.tuples(st.integers(1, 100_000), values)))]
    [panel] = parse_panels(
        render_figure([[Panel([Line("", samples)])]], "Measure", as_percent=as_percent, size=(400, 300))
    ).values()
    points = [
        point
        for shape in find_elements(panel, "polyline") + find_elements(panel, "polygon")
        for point in parse_points(shape)
    ]
    assert points and all(0 <= x <= 400 and 0 <= y <= 300 for x, y in points)
