// The report's Plotly charts. A "row" is a LeaderboardRow of leaderboard.py.
// A "point" is any object with a score `value` and its confidence interval, `low` to `high`.
"use strict";

const SERIES_COLORS = ["#2f7ed8", "#e8801a", "#1fa67a", "#c8509b", "#8a6fdf", "#b39a14", "#1aa3b8", "#d9534f"];
const MAX_LEADERBOARD_CHART_ROWS = 60;

const getThemeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Plotly interprets some HTML in labels, and %{…} in hover templates.
const escapeLabel = (text) => String(text).replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
const truncateLabel = (text, maxLength) =>
  escapeLabel(text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);
const getMaxLabelLength = (container) => Math.max(14, Math.floor(container.clientWidth / 17));
const formatRowLabel = (row) => (row.is_complete ? row.label : `${row.label} (incomplete)`);
const formatAxisTitle = ({ metric, higher_is_better: isHigherBetter }) =>
  escapeLabel(isHigherBetter ? metric : `${metric} (lower is better)`);
const getScoredRows = (leaderboard) => leaderboard.rows.filter((row) => row.value !== null);

function formatHoverText(leaderboard, label, point) {
  const [value, low, high] = [point.value, point.low, point.high]
    .map((score) => score.toFixed(leaderboard.decimal_counts[leaderboard.metric]));
  return `${escapeLabel(label)}<br>${value} (${low} to ${high})`;
}

function buildErrorBars(points) {
  return {
    type: "data", symmetric: false, thickness: 1.5, width: 3,
    array: points.map((point) => point.high - point.value),
    arrayminus: points.map((point) => point.value - point.low),
  };
}

// Returns the shapes of a dashed line at the majority baseline. `scoreAxis` is "x" or "y".
function buildBaselineShapes(leaderboard, scoreAxis) {
  if (!leaderboard.majority_baseline) return [];
  const [, score] = leaderboard.majority_baseline;
  const crossAxis = scoreAxis === "x" ? "y" : "x";
  return [{
    type: "line", line: { color: getThemeColor("muted"), dash: "dash", width: 1 },
    [`${scoreAxis}0`]: score, [`${scoreAxis}1`]: score,
    [`${crossAxis}ref`]: "paper", [`${crossAxis}0`]: 0, [`${crossAxis}1`]: 1,
  }];
}

// Draws `traces` in the report's theme. The options override Plotly's layout.
function drawChart(container, traces, { height = 300, xaxis = {}, yaxis = {}, ...layout }) {
  const axisDefaults = { gridcolor: getThemeColor("border"), zeroline: false, automargin: true, fixedrange: true };
  container.style.height = `${height}px`;
  Plotly.react(container, traces.map((trace) => ({ hoverinfo: "text", ...trace })), {
    height, margin: { l: 10, r: 10, t: 10, b: 10 }, showlegend: false,
    paper_bgcolor: getThemeColor("background"), plot_bgcolor: getThemeColor("background"),
    font: { color: getThemeColor("text"), family: getComputedStyle(document.body).fontFamily, size: 12 },
    xaxis: { ...axisDefaults, ...xaxis }, yaxis: { ...axisDefaults, ...yaxis }, ...layout,
  }, { displayModeBar: false, responsive: true });
}

// Draws one labelled point with its interval on each line, colored by its `standing`.
function drawForestPlot(container, leaderboard, points, shapes = []) {
  const traces = points.map((point, index) => ({
    x: [point.value], y: [index], error_x: buildErrorBars([point]),
    text: [formatHoverText(leaderboard, point.label, point)],
    mode: "markers", marker: { color: getThemeColor(point.standing), size: 9 },
  }));
  drawChart(container, traces, {
    height: 60 + 26 * points.length, shapes,
    xaxis: { title: { text: formatAxisTitle(leaderboard), standoff: 6 } },
    yaxis: {
      tickvals: points.map((_, index) => index), range: [points.length - 0.5, -0.5], showgrid: false,
      ticktext: points.map((point) => `${truncateLabel(point.label, getMaxLabelLength(container))} `),
    },
  });
}

function drawLeaderboardChart(container, leaderboard) {
  const rows = getScoredRows(leaderboard).slice(0, MAX_LEADERBOARD_CHART_ROWS);
  const points = rows.map((row) => ({ ...row, label: formatRowLabel(row) }));
  container.hidden = !points.length;
  drawForestPlot(container, leaderboard, points, buildBaselineShapes(leaderboard, "x"));
}

// Returns `{ label, rows }` for each combination of the axes other than shots, best first.
function groupRowsIntoSeries(rows) {
  const countValues = (axis) => new Set(rows.map((row) => row.setting[axis]).filter((value) => value !== null)).size;
  const seriesAxes = Object.keys(rows[0].setting).filter((axis) => axis !== "shots" && countValues(axis) > 1);
  const formatSeriesLabel = (setting) =>
    seriesAxes.map((axis) => setting[axis]).filter((value) => value !== null).join(" · ");
  const fewShotRows = rows.filter((row) => row.setting.shots > 0);
  const settingsByLabel = new Map(fewShotRows.map(({ setting }) => [formatSeriesLabel(setting), setting]));
  // A zero-shot cell has null for `examples`, so it belongs to the series of every strategy.
  const isInSeries = (row, setting) => seriesAxes.every((axis) => [setting[axis], null].includes(row.setting[axis]));
  return [...settingsByLabel].map(([label, setting]) => ({
    label,
    rows: rows.filter((row) => isInSeries(row, setting)).sort((a, b) => a.setting.shots - b.setting.shots),
  }));
}

function drawShotsChart(container, leaderboard) {
  const rows = getScoredRows(leaderboard).filter((row) => row.setting.shots !== null);
  const shotCounts = [...new Set(rows.map((row) => row.setting.shots))];
  container.parentNode.hidden = shotCounts.length < 2;
  if (container.parentNode.hidden) return;
  const allSeries = groupRowsIntoSeries(rows);
  const visibleSeries = allSeries.slice(0, SERIES_COLORS.length);
  // Series are offset horizontally so that their error bars do not overlap.
  const offsetStep = (Math.max(...shotCounts) - Math.min(...shotCounts)) / 120;
  const traces = visibleSeries.map((series, index) => ({
    name: truncateLabel(series.label, 40), mode: "lines+markers", line: { color: SERIES_COLORS[index] },
    x: series.rows.map((row) => row.setting.shots + (index - (visibleSeries.length - 1) / 2) * offsetStep),
    y: series.rows.map((row) => row.value), error_y: buildErrorBars(series.rows),
    text: series.rows.map((row) => formatHoverText(leaderboard, formatRowLabel(row), row)),
    marker: { size: 7, symbol: series.rows.map((row) => (row.is_complete ? "circle" : "circle-open")) },
  }));
  const legendTitle = allSeries.length > visibleSeries.length ? `The best ${visibleSeries.length}:` : "";
  drawChart(container, traces, {
    showlegend: visibleSeries.length > 1, shapes: buildBaselineShapes(leaderboard, "y"),
    legend: { orientation: "h", y: 1.02, yanchor: "bottom", title: { text: legendTitle } },
    xaxis: { title: { text: "examples in the prompt" }, tickvals: shotCounts },
    yaxis: { title: { text: formatAxisTitle(leaderboard) } },
  });
}

function drawTokensChart(container, leaderboard) {
  const rows = getScoredRows(leaderboard).filter((row) => row.tokens_per_item);
  container.parentNode.hidden = rows.length < 2;
  if (container.parentNode.hidden) return;
  const maxTokens = Math.max(...rows.map((row) => row.tokens_per_item));
  const isBetter = (a, b) => (leaderboard.higher_is_better ? a.value > b.value : a.value < b.value);
  const paretoFrontier = rows.filter((row) =>
    !rows.some((other) => other.tokens_per_item <= row.tokens_per_item && isBetter(other, row)));
  const labelledRows = [paretoFrontier[0], paretoFrontier.at(-1)];
  const traces = rows.map((row) => ({
    x: [row.tokens_per_item], y: [row.value], error_y: buildErrorBars([row]),
    hovertext: [formatHoverText(leaderboard, formatRowLabel(row), row)],
    mode: "markers+text", marker: { color: getThemeColor(row.standing), size: 9 }, cliponaxis: false,
    text: [labelledRows.includes(row) ? ` ${truncateLabel(formatRowLabel(row), getMaxLabelLength(container))} ` : ""],
    textposition: row.tokens_per_item > maxTokens / 2 ? "top left" : "top right",
  }));
  drawChart(container, traces, {
    shapes: buildBaselineShapes(leaderboard, "y"),
    xaxis: { title: { text: "tokens per item (input + output)" }, range: [0, maxTokens * 1.08] },
    yaxis: { title: { text: formatAxisTitle(leaderboard) } },
  });
}

function drawConfusionMatrix(container, matrix) {
  container.parentNode.hidden = !matrix?.rows.length;
  if (container.parentNode.hidden) return;
  const buildTicks = (labels) => ({
    tickvals: labels.map((_, index) => index), ticktext: labels.map((label) => truncateLabel(label, 20)),
    showgrid: false,
  });
  const normalizeCounts = (counts) => {
    const total = counts.reduce((sum, count) => sum + count) || 1;
    return counts.map((count) => count / total);
  };
  const heatmap = {
    type: "heatmap", showscale: false, xgap: 2, ygap: 2, zmin: 0, zmax: 1,
    colorscale: [[0, getThemeColor("surface")], [1, getThemeColor("tied")]],
    z: matrix.counts.map(normalizeCounts),
    text: matrix.counts.map((counts) => counts.map((count) => (count ? count.toLocaleString("en") : ""))),
    texttemplate: "%{text}",
    hovertext: matrix.counts.map((counts, rowIndex) => counts.map((count, columnIndex) =>
      escapeLabel(`${matrix.rows[rowIndex]} predicted as ${matrix.columns[columnIndex]}: ${count}`))),
  };
  drawChart(container, [heatmap], {
    height: Math.max(220, 150 + 20 * matrix.rows.length),
    xaxis: { title: { text: "prediction (answers, over all seeds)" }, ...buildTicks(matrix.columns) },
    yaxis: { title: { text: "gold" }, autorange: "reversed", ...buildTicks(matrix.rows) },
  });
}

// Draws a marker for each bin of answers, whose area is their count, and the line of exact predictions.
function drawPredictionScatter(container, scatter) {
  container.parentNode.hidden = !scatter;
  if (!scatter) return;
  const { points, scale, ticks, clipped_count: clippedCount } = scatter;
  const counts = points.map(([, , count]) => count);
  const labelsByValue = new Map(ticks);
  const formatValue = (value) => escapeLabel(labelsByValue.get(value) ?? Number(value.toPrecision(4)));
  const diagonal = {
    x: scale, y: scale, mode: "lines", hoverinfo: "skip",
    line: { color: getThemeColor("muted"), dash: "dash", width: 1 },
  };
  const markers = {
    x: points.map(([gold]) => gold), y: points.map(([, prediction]) => prediction), mode: "markers",
    text: points.map(([gold, prediction, count]) => `${formatValue(gold)} predicted as ${formatValue(prediction)}: ${count}`),
    marker: {
      color: getThemeColor("tied"), opacity: 0.6, line: { width: 0 },
      size: counts, sizemode: "area", sizeref: Math.max(8, ...counts) / 300, sizemin: 2,
    },
  };
  const tickOptions = ticks.length
    ? { tickvals: ticks.map(([value]) => value), ticktext: ticks.map(([, label]) => truncateLabel(label, 20)) }
    : {};
  drawChart(container, [diagonal, markers], {
    height: 340,
    xaxis: { title: { text: "gold" }, ...tickOptions },
    yaxis: { title: { text: clippedCount ? `prediction (${clippedCount} clipped)` : "prediction" }, ...tickOptions },
  });
}

// Draws each label's true positives, false negatives and false positives as a stacked bar.
function drawLabelErrors(container, labels) {
  container.parentNode.hidden = !labels;
  if (!labels) return;
  const formatRatio = (numerator, denominator) => (denominator ? numerator / denominator : 0).toFixed(3);
  const descriptions = labels.map(([label, found, missed, spurious]) =>
    `${escapeLabel(label)}: precision ${formatRatio(found, found + spurious)}, ` +
    `recall ${formatRatio(found, found + missed)}, F1 ${formatRatio(2 * found, 2 * found + missed + spurious)}`);
  const series = [["true positives", "best"], ["false negatives", "warning"], ["false positives", "wrong"]];
  const positions = labels.map((_, index) => index);
  const traces = series.map(([name, color], index) => ({
    type: "bar", orientation: "h", name, marker: { color: getThemeColor(color) },
    x: labels.map((counts) => counts[index + 1]), y: positions,
    hovertext: labels.map((counts, row) => `${counts[index + 1]} ${name}<br>${descriptions[row]}`),
  }));
  drawChart(container, traces, {
    height: 100 + 20 * labels.length, barmode: "stack", showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { title: { text: "answers, over all seeds" } },
    yaxis: {
      tickvals: positions, ticktext: labels.map(([label]) => `${truncateLabel(label, 20)} `),
      range: [labels.length - 0.5, -0.5], showgrid: false,
    },
  });
}

// Draws one cell's score in each group of a data column.
function drawBreakdownChart(container, leaderboard, breakdown, cellIndex) {
  container.parentNode.hidden = !breakdown;
  if (!breakdown) return;
  const points = breakdown.groups.flatMap(([label, itemCount], groupIndex) => {
    const score = breakdown.scores[cellIndex][groupIndex];
    if (!score) return [];
    const [value, low, high] = score;
    return [{ label: `${label} (${itemCount})`, value, low, high, standing: "tied" }];
  });
  drawForestPlot(container, leaderboard, points);
}
