// Switches between the report's tabs, and draws a tab's charts when it is shown.
"use strict";

// One leaderboard for each tab. The tab of reference tables, which comes last, has none.
const leaderboards = JSON.parse(document.getElementById("data").textContent);
const tabPanels = [...document.querySelectorAll("main")];
const tabButtons = [...document.querySelectorAll("nav button")];
const initializedTabs = new Set();
let activeTabIndex = 0;

function drawErrorAnalysis(panel, leaderboard) {
  const cellIndex = Number(panel.querySelector("h2 .cell").value);
  const breakdown = leaderboard.breakdowns[Number(panel.querySelector(".column").value)];
  drawConfusionMatrix(panel.querySelector(".confusion"), leaderboard.confusion_matrices[cellIndex]);
  drawPredictionScatter(panel.querySelector(".predictions"), leaderboard.scatters[cellIndex]);
  drawLabelErrors(panel.querySelector(".label-errors"), leaderboard.label_errors[cellIndex]);
  drawBreakdownChart(panel.querySelector(".breakdown"), leaderboard, breakdown, cellIndex);
}

function initializeControls(panel, leaderboard) {
  const { rows, confusion_matrices: confusionMatrices, breakdowns } = leaderboard;
  const cellSelect = panel.querySelector("h2 .cell");
  const columnSelect = panel.querySelector(".column");
  cellSelect.append(...confusionMatrices.map((_, index) => new Option(formatRowLabel(rows[index]), index)));
  columnSelect.append(...breakdowns.map(({ column }, index) => new Option(column, index)));
  for (const select of [cellSelect, columnSelect]) {
    select.addEventListener("input", () => drawErrorAnalysis(panel, leaderboard));
  }
  cellSelect.parentNode.hidden = !confusionMatrices[0] && !leaderboard.is_graded && !breakdowns.length;
  initializeItemBrowser(panel.querySelector(".browser"), leaderboard);
}

function showTab(tabIndex) {
  activeTabIndex = tabIndex;
  for (const [index, panel] of tabPanels.entries()) panel.hidden = index !== tabIndex;
  for (const [index, button] of tabButtons.entries()) button.setAttribute("aria-pressed", index === tabIndex);
  const panel = tabPanels[tabIndex];
  const leaderboard = leaderboards[tabIndex];
  if (!leaderboard) return;
  drawLeaderboardChart(panel.querySelector(".intervals"), leaderboard);
  drawShotsChart(panel.querySelector(".shots"), leaderboard);
  drawTokensChart(panel.querySelector(".tokens"), leaderboard);
  if (leaderboard.sample) {
    if (!initializedTabs.has(tabIndex)) initializeControls(panel, leaderboard);
    initializedTabs.add(tabIndex);
    drawErrorAnalysis(panel, leaderboard);
  }
  // Hiding a chart widens the adjacent chart's container, possibly after that chart was drawn.
  for (const chart of panel.querySelectorAll("section:not([hidden]) > .js-plotly-plot:not([hidden])")) {
    Plotly.Plots.resize(chart);
  }
}

for (const [index, button] of tabButtons.entries()) button.addEventListener("click", () => showTab(index));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showTab(activeTabIndex));
showTab(0);
