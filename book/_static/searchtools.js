// Replaces Sphinx's search script. The search page loads passages.js, which calls showSearchResults().
const MAX_RESULT_COUNT = 60;
const ALIASES = {
  ...{ alpha: "α", beta: "β", gamma: "γ", delta: "δ", theta: "θ", lambda: "λ", pi: "π", tau: "τ" },
  ac: "acbook(?:\\.\\w+)*?", // ac.check is acbook.notebook.check
};
const SUFFIX = "(?:ations?|ings?|ies|ed|es|[esy])";
// British and American spellings: normalise/normalize, modelling/modeling, behaviour/behavior, centre/center.
const LETTER_VARIANTS = { s: "[sz]", z: "[sz]", l: "ll?", r: "[ue]?r" };

/** Return `text` in lower case without accents, one character for each, so that indices are preserved. */
function normaliseText(text) {
  const unaccented = text.replace(/[Łł]/g, "l").replace(/[^\0-\x7f]/g, (letter) => letter.normalize("NFD")[0]);
  return unaccented.replace(/[A-Z]/g, (letter) => letter.toLowerCase());
}

/** Return the regex source that matches `word` as a prefix, or in another inflection, spelling or hyphenation. */
function buildWordPattern(word, index, words) {
  if (/^(\d+|p\.\d+|\d+\.\d+)$/.test(word)) return `(?<![\\w.])${word.replace(".", "\\.")}(?!\\.?\\d)`;
  const start = `(?:(?<![a-z])${index ? `|(?<=${words[index - 1]})` : ""})`; // "time scale" matches "timescale"
  if (Object.hasOwn(ALIASES, word)) return `${start}(?:${word}|${ALIASES[word]})(?![a-z])`;
  if (word.length < 3) return `${start}${word}(?![a-z])`;
  const stem = word.replace(new RegExp(`(?<=....)${SUFFIX}$`), "").replace(/(?<=..)(.)\1$/, "$1");
  const letters = [...stem.replace(/our/g, "or").replace(/ll/g, "l").replace(/ter/g, "tr")];
  const parts = letters.map((letter, k) => {
    const separator = k >= 3 && letters.length - k >= 3 ? "[-–_ ]?" : "[-–_]?"; // "timescale" matches "time scale"
    return (k ? separator : "") + (LETTER_VARIANTS[letter] ?? letter);
  });
  return `${start}${parts.join("")}(?:${letters.at(-1)}?${SUFFIX}?(?![a-z])|${word.slice(stem.length)})`;
}

/** Return a function that scores a passage. The score is 0 unless the passage or its page has every word. */
function createScorer(words, patterns) {
  const wordRegexes = patterns.map((pattern) => new RegExp(pattern, "g"));
  const phraseRegex = new RegExp(patterns.join("(?:['’]s)?[^a-z0-9]{0,3}"));
  const wholeNameRegex = new RegExp(`(?:^(?:the )?|\\.)${phraseRegex.source}\\)?$`, "m");
  return ({ names, page, text, boost }) => {
    const fields = [names.join("\n"), text, page].map(normaliseText);
    const [heading, body] = fields;
    if (heading.startsWith("equation (") && !/\d/.test(words.join())) return 0; // found only by number
    let score = 0;
    for (const regex of wordRegexes) {
      const [headingCount, bodyCount, pageCount] = fields.map((field) => field.match(regex)?.length ?? 0);
      if (!headingCount && !bodyCount && !pageCount) return 0;
      score += (headingCount ? 20 : 0) + Math.min(bodyCount, 5);
    }
    if (wordRegexes.some((regex) => heading.match(regex))) score += boost;
    if (heading.endsWith(`.${words.at(-1)}`)) score += 20; // acbook.simulate before acbook.Simulation
    score += 40 * wholeNameRegex.test(heading) + 10 * phraseRegex.test(heading);
    return score + 5 * phraseRegex.test(body);
  };
}

/** Return a paragraph with about two lines of `text`, from just before its first match, with the matches marked. */
function createExcerpt(text, patterns) {
  const regex = new RegExp(patterns.join("|"), "g");
  const firstIndex = normaliseText(text).search(regex);
  const start = firstIndex > 70 ? text.lastIndexOf(" ", firstIndex - 60) + 1 : 0;
  const excerpt = (start ? "… " : "") + text.slice(start, start + 220) + (text.length > start + 220 ? " …" : "");
  const paragraph = document.createElement("p");
  let end = 0;
  for (const { index, 0: word } of normaliseText(excerpt).matchAll(regex)) {
    paragraph.append(excerpt.slice(end, index), createElement("mark", excerpt.substr(index, word.length)));
    end = index + word.length;
  }
  paragraph.append(excerpt.slice(end));
  return paragraph;
}

function createElement(tag, textContent, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent, ...properties });
}

function showSearchResults(passages) {
  const query = new URLSearchParams(location.search).get("q") ?? "";
  for (const input of document.querySelectorAll("input[name=q]")) input.value = query;
  const words = normaliseText(query).replace(/['’]s\b/g, "").match(/(\d+|p)\.\d+|[\p{L}\p{N}]+/gu);
  if (!words) return;
  const patterns = words.map(buildWordPattern);
  const scorePassage = createScorer(words, patterns);
  const results = passages
    .map((passage) => ({ ...passage, score: scorePassage(passage) }))
    .filter((passage) => passage.score)
    .sort((a, b) => b.score - a.score);
  const list = createElement("ul", "", { className: "ac-results-list" });
  for (const { names: [title], page, url, text } of results.slice(0, MAX_RESULT_COUNT)) {
    list.appendChild(createElement("li", "")).append(
      createElement("a", title, { href: url }),
      createElement("small", title === page ? "" : page),
      createExcerpt(text, patterns),
    );
  }
  const prefix = results.length > MAX_RESULT_COUNT ? `The best ${MAX_RESULT_COUNT} of ` : "";
  const summary = results.length ? `${prefix}${results.length} found.` : "Nothing has all of those words.";
  document.getElementById("search-results").append(createElement("p", summary, { role: "status" }), list);
}

document.addEventListener("DOMContentLoaded", () => {
  if (!document.getElementById("search-results")) return;
  document.head.append(createElement("script", "", { src: "passages.js" }));
});
