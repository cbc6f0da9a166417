// The item browser: filters and lists the sample that item_browser.py encodes.
"use strict";

const PAGE_SIZE = 25;

// Strings in `children` become text nodes, so data and replies are never parsed as markup.
function createElement(tagName, className, ...children) {
  const element = Object.assign(document.createElement(tagName), { className });
  element.append(...children);
  return element;
}

// Returns a details element that calls `createContent` when it is first opened.
function createLazyDetails(summary, createContent) {
  const details = createElement("details", "", summary);
  details.addEventListener("toggle", () => details.append(...createContent()), { once: true });
  return details;
}

const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength)}…` : text);
const formatCount = (count) => count.toLocaleString("en");
const isAnswered = (answer) => !["failed", "pending"].includes(answer.outcome);

function decodeItem(sample, [row, inputIndex, alwaysWrongFlag, encodedAnswers]) {
  return { row, input: sample.texts[inputIndex], isAlwaysWrong: Boolean(alwaysWrongFlag), encodedAnswers };
}

// Returns one cell's answers to an item, one for each seed.
function decodeAnswers({ texts, seeds }, item, cellIndex) {
  const encodedAnswers = item.encodedAnswers.slice(cellIndex * seeds.length, (cellIndex + 1) * seeds.length);
  return encodedAnswers.map(([outcome, reply, prediction, gold, prompt, stepOutputs, extractedFlag], seedIndex) => ({
    outcome: texts[outcome], reply: texts[reply], prediction: texts[prediction], gold: texts[gold],
    encodedMessages: texts[prompt], stepOutputs: texts[stepOutputs], isExtracted: Boolean(extractedFlag),
    seed: seeds[seedIndex], cellIndex,
  }));
}

function matchesOutcome(item, answer, outcome) {
  if (outcome === "always-wrong") return item.isAlwaysWrong;
  if (outcome === "extracted") return answer.isExtracted;
  return !outcome || answer.outcome === outcome;
}

// Returns the item's answers that pass `filter`. If the filter has another cell, only disagreements
// pass, and each answer is followed by the other cell's under the same seed.
function filterAnswers(sample, item, filter) {
  let answers = decodeAnswers(sample, item, filter.cellIndex)
    .filter((answer) => matchesOutcome(item, answer, filter.outcome));
  if (filter.otherCellIndex !== null) {
    const otherAnswers = decodeAnswers(sample, item, filter.otherCellIndex);
    answers = answers.flatMap((answer) => {
      const other = otherAnswers.find(({ seed }) => seed === answer.seed);
      const isDisagreement = isAnswered(answer) && isAnswered(other) && answer.prediction !== other.prediction;
      return isDisagreement ? [answer, other] : [];
    });
  }
  const searchedTexts = [item.input, ...answers.map((answer) => answer.reply)];
  return searchedTexts.some((text) => text.toLowerCase().includes(filter.query)) ? answers : [];
}

function createOutcomeTags(answer) {
  const tags = createElement("span", "", createElement("span", `tag ${answer.outcome}`, answer.outcome));
  if (answer.isExtracted) tags.append(" ", createElement("span", "tag extracted", "extracted"));
  return tags;
}

function createAnswerCard(leaderboard, item, answer) {
  const cellLabel = formatRowLabel(leaderboard.rows[answer.cellIndex]);
  const card = createElement("div", "answer",
    createOutcomeTags(answer),
    createElement("span", "muted", ` ${cellLabel} · seed ${answer.seed}`),
    createElement("pre", "reply", answer.reply),
    createElement("div", "muted", `prediction: ${answer.prediction || "none"} · gold: ${answer.gold}`));
  if (answer.stepOutputs) {
    const createOutputs = () => [createElement("pre", "prompt", answer.stepOutputs)];
    card.append(createLazyDetails(createElement("summary", "muted", "the steps' outputs"), createOutputs));
  }
  if (answer.encodedMessages.length) {
    // A message is encoded as its role and the fragments around the item's input.
    const createMessages = () => answer.encodedMessages.flatMap(([role, ...fragmentIndices]) => [
      createElement("div", "muted", role),
      createElement("pre", "prompt", fragmentIndices.map((index) => leaderboard.sample.texts[index]).join(item.input)),
    ]);
    card.append(createLazyDetails(createElement("summary", "muted", "the exact prompt"), createMessages));
  }
  return card;
}

// Returns a list entry whose summary previews the first `previewCount` of `answers`.
function createItemEntry(leaderboard, { item, answers }, previewCount) {
  const previews = answers.slice(0, previewCount).map((answer) =>
    createElement("span", "", `${truncateText(answer.prediction, 40)} `, createOutcomeTags(answer)));
  const summary = createElement("summary", "",
    createElement("span", "muted", String(item.row)),
    createElement("span", "input", truncateText(item.input, 240)),
    createElement("span", "muted", `gold: ${truncateText(answers[0].gold, 40)}`),
    ...previews);
  return createLazyDetails(summary, () => answers.map((answer) => createAnswerCard(leaderboard, item, answer)));
}

function describeMatches(sample, items, matchCount) {
  const text = `${formatCount(matchCount)} of ${formatCount(items.length)} items.`;
  if (items.length === sample.total_count) return text;
  const alwaysWrongCount = items.filter((item) => item.isAlwaysWrong).length;
  return `${text} They are a random sample of all ${formatCount(sample.total_count)}, which oversamples the items` +
    ` that are wrong in every cell (${formatCount(alwaysWrongCount)} of ${formatCount(sample.always_wrong_count)}` +
    " are included). answers.parquet has all items.";
}

function initializeItemBrowser(container, leaderboard) {
  const { sample, rows } = leaderboard;
  const items = sample.items.map((encodedItem) => decodeItem(sample, encodedItem));
  const cellSelect = container.querySelector(".cell");
  const outcomeSelect = container.querySelector(".outcome");
  const otherCellSelect = container.querySelector(".other-cell");
  const searchInput = container.querySelector("input");
  const list = container.querySelector(".list");
  const moreButton = container.querySelector(".more");
  for (const [index, row] of rows.entries()) {
    cellSelect.append(new Option(formatRowLabel(row), index));
    otherCellSelect.append(new Option(`where it disagrees with ${formatRowLabel(row)}`, index));
  }
  otherCellSelect.hidden = rows.length < 2;
  let matches = [];

  function appendPage() {
    const page = matches.slice(list.children.length, list.children.length + PAGE_SIZE);
    const previewCount = otherCellSelect.value ? 2 : 1;
    list.append(...page.map((match) => createItemEntry(leaderboard, match, previewCount)));
    moreButton.hidden = list.children.length === matches.length;
  }

  function applyFilter() {
    const filter = {
      cellIndex: Number(cellSelect.value),
      otherCellIndex: otherCellSelect.value ? Number(otherCellSelect.value) : null,
      outcome: outcomeSelect.value,
      query: searchInput.value.toLowerCase(),
    };
    matches = items.map((item) => ({ item, answers: filterAnswers(sample, item, filter) }))
      .filter(({ answers }) => answers.length);
    container.querySelector(".count").textContent = describeMatches(sample, items, matches.length);
    list.replaceChildren();
    appendPage();
  }

  for (const control of [cellSelect, outcomeSelect, otherCellSelect, searchInput]) {
    control.addEventListener("input", applyFilter);
  }
  moreButton.addEventListener("click", appendPage);
  applyFilter();
}
