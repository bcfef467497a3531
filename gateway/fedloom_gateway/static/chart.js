// The display style of each metric, and the chart of metrics and rejections by round.
import { createSvg, formatPercent, h, renderCard, renderLegend, renderTile } from "./dom.js";

// The metrics that range from 0 to 1, each with its label, colour and optional note.
const FRACTION_METRICS = {
  accuracy: ["Accuracy", "#2563b0"],
  backdoor_accuracy: ["Backdoor accuracy", "#cf3f2e", "how often the trigger works"],
  auroc: ["AUROC", "#1d8a5b"],
  sensitivity: ["Sensitivity", "#8a5bc4"],
  specificity: ["Specificity", "#c98a0b"],
};
const WIDTH = 660, HEIGHT = 236, LEFT_MARGIN = 46, RIGHT_MARGIN = 14, PLOT_TOP = 10, PLOT_BOTTOM = 190, MAX_BAR_HEIGHT = 22;

export function getMetricStyle(name) {
  const isFraction = Object.hasOwn(FRACTION_METRICS, name);
  const [label, colour, note = "on held-out data"] = isFraction ? FRACTION_METRICS[name] : [name, "#2563b0"];
  return { name, label, colour, note, isFraction, formatValue: isFraction ? formatPercent : (value) => `${+value.toPrecision(4)}` };
}

// One tile for each metric of `round`, which may be null. A figure that was adjusted or is unconfirmed says so.
export function renderMetricTiles(round) {
  return Object.entries(round?.metrics ?? {}).map(([name, value]) => {
    const { label, formatValue, note } = getMetricStyle(name);
    const marks = [round.adjusted_metrics.includes(name) && "adjusted", round.unconfirmed_metrics.includes(name) && "unconfirmed"];
    return renderTile(label, formatValue(value), [`${note}, round ${round.round}`, ...marks.filter(Boolean)].join("; "));
  });
}

// Plot all fraction metrics on one axis from 0 to 1. If there is none, plot only the first metric, on its own range.
export function renderChart(curve, job, headline) {
  const notes = (headline?.metric_notes ?? []).map((note) => h("p", { class: "footnote" }, note));
  const allMetrics = [...new Set(curve.flatMap((point) => Object.keys(point.metrics)))].map(getMetricStyle);
  const fractionMetrics = allMetrics.filter((metric) => metric.isFraction);
  const plottedMetrics = fractionMetrics.length ? fractionMetrics : allMetrics.slice(0, 1);
  if (!plottedMetrics.length) {
    return renderCard("Accuracy", null, h("p", { class: "empty" }, "No round has figures yet."), notes);
  }
  const filterPoints = (name) => curve.filter((point) => name in point.metrics);
  const values = filterPoints(plottedMetrics[0].name).map((point) => point.metrics[plottedMetrics[0].name]);
  const [minValue, maxValue] = fractionMetrics.length ? [0, 1] : [Math.min(0, ...values), Math.max(1e-9, ...values)];
  const maxRound = Math.max(2, job.ending ? job.final_rounds : Math.min(job.rounds, Math.max(20, 2 * job.final_rounds)));
  const scaleX = (round) => LEFT_MARGIN + ((WIDTH - LEFT_MARGIN - RIGHT_MARGIN) * (round - 0.5)) / maxRound;
  const scaleY = (value) => PLOT_BOTTOM - ((PLOT_BOTTOM - PLOT_TOP) * (value - minValue)) / (maxValue - minValue);

  const gridLines = [0, 0.25, 0.5, 0.75, 1].map((fraction) => minValue + fraction * (maxValue - minValue)).map((value) => [
    createSvg("line", { x1: LEFT_MARGIN, x2: WIDTH - RIGHT_MARGIN, y1: scaleY(value), y2: scaleY(value) }),
    createSvg("text", { x: LEFT_MARGIN - 8, y: scaleY(value) + 4, "text-anchor": "end" },
      fractionMetrics.length ? `${100 * value}%` : +value.toPrecision(2)),
  ]);
  const tickInterval = [1, 10, 100, 1000, 10000].flatMap((n) => [n, 2 * n, 5 * n]).find((n) => maxRound / n <= 10);
  const ticks = Array.from({ length: maxRound / tickInterval }, (_, index) => (index + 1) * tickInterval)
    .map((round) => createSvg("text", { x: scaleX(round), y: HEIGHT - 4, "text-anchor": "middle" }, round));
  const maxRejections = Math.max(...curve.map((point) => point.rejections));
  const width = Math.max(1, Math.min(14, (0.7 * (scaleX(curve.at(-1).round) - scaleX(0))) / curve.length));
  const rejectionBars = curve.filter((point) => point.rejections).map(({ round, rejections }) => {
    const height = (MAX_BAR_HEIGHT * rejections) / maxRejections;
    return createSvg("rect", { x: scaleX(round) - width / 2, y: PLOT_BOTTOM + 6 + MAX_BAR_HEIGHT - height, width, height, rx: 1.5 },
      createSvg("title", null, `${rejections} rejected`));
  });
  const lines = plottedMetrics.map(({ name, colour, label, formatValue }) => {
    const points = filterPoints(name).map(({ round, metrics }) =>
      [scaleX(round), scaleY(metrics[name]), `Round ${round}: ${label} ${formatValue(metrics[name])}`]);
    return [
      createSvg("polyline", { points: points.map(([cx, cy]) => `${cx},${cy}`).join(" "), stroke: colour }),
      points.slice(curve.length > 40 ? -1 : 0)
        .map(([cx, cy, tooltip]) => createSvg("circle", { cx, cy, r: 3, fill: colour }, createSvg("title", null, tooltip))),
    ];
  });
  const title = `${plottedMetrics[0].label} by round`;
  return renderCard(title, renderLegend([...plottedMetrics.map(({ label, colour }) => [label, colour]), ["Rejections", "#eeb1a9"]]),
    createSvg("svg", { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      gridLines, ticks, rejectionBars, lines),
    notes);
}
