// Text is inserted only through textContent, so it is never parsed as HTML.
const DEBOUNCE_MS = 500;
const MAX_SHORT_CHARACTERS = 1000; // A longer text is translated only on submit, without alternatives or a heat map.
const WARNING_MESSAGES = {
  truncated: "A sentence reached its length limit and is cut off.",
  unknown_token: "The model cannot write a character, which is missing or was guessed.",
  untranslated: "Some or all of the text was not translated.",
  missing_term: "A glossary term is missing from the translation.",
};

const getElement = (id) => document.getElementById(id);
const [form, source, target, text, translation, message, sentence] =
  ["form", "source", "target", "text", "translation", "message", "sentence"].map(getElement);
let languages = [];
let alignment = [];
let abortController, debounceTimer;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// A model with many source languages can detect one that is not listed.
const languageNames = new Intl.DisplayNames("en", { type: "language" });
const getLanguageName = (code) =>
  (languages.find((language) => language.code === code)?.name ?? languageNames.of(code)) +
  (code.includes("-") ? ` (${code})` : "");
const createOption = (code) => new Option(getLanguageName(code), code);

function updateTargetOptions() {
  const sources = languages.filter((language) => ["auto", language.code].includes(source.value));
  const codes = [...new Set(sources.flatMap((language) => language.targets))];
  const previousTarget = target.value;
  target.replaceChildren(...codes.map(createOption));
  if (codes.includes(previousTarget)) target.value = previousTarget;
}

function renderAttention() {
  const selected = alignment[sentence.value];
  getElement("attention-section").hidden = !selected;
  if (!selected) return;
  const columnHeaders = selected.source.map((word) =>
    createElement("th", { scope: "col" }, createElement("span", { textContent: word })),
  );
  const rows = selected.target.map((word, row) => {
    const cells = selected.weights[row].map((weight, column) => {
      const percent = `${Math.round(100 * weight)}%`;
      const cell = createElement("td", { title: `${word}, ${selected.source[column]}: ${percent}`, ariaLabel: percent });
      cell.style.setProperty("--weight", percent);
      return cell;
    });
    return createElement("tr", {}, createElement("th", { scope: "row", textContent: word }), ...cells);
  });
  const tableHead = createElement("thead", {}, createElement("tr", {}, createElement("td", {}), ...columnHeaders));
  getElement("attention").replaceChildren(tableHead, createElement("tbody", {}, ...rows));
}

function renderResult({ translatedText = "", alternatives = [], warnings = [], ...result }) {
  Object.assign(translation, { textContent: translatedText, lang: target.value, ariaBusy: "false" });
  getElement("alternatives").replaceChildren(...alternatives.map((textContent) => createElement("li", { textContent })));
  getElement("alternatives-section").hidden = !alternatives.length;
  alignment = result.alignment ?? [];
  sentence.replaceChildren(...alignment.map((entry, index) => new Option(entry.source.join(" ").slice(0, 40), index)));
  getElement("sentence-field").hidden = alignment.length < 2;
  renderAttention();
  message.textContent = [
    result.error && `Not translated: ${result.error}.`,
    result.detectedLanguage && `Detected ${getLanguageName(result.detectedLanguage.language)}.`,
    ...warnings.map((code) => WARNING_MESSAGES[code] ?? `Warning: ${code}.`),
  ].filter(Boolean).join(" ");
}

async function translate() {
  clearTimeout(debounceTimer);
  abortController?.abort();
  if (!text.value.trim()) return renderResult({});
  const { signal } = (abortController = new AbortController());
  const optionalFields = text.value.length <= MAX_SHORT_CHARACTERS ? { alternatives: 3, alignment: true } : {};
  const body = { q: text.value, source: source.value, target: target.value, api_key: getElement("key").value, ...optionalFields };
  translation.ariaBusy = "true";
  message.textContent = "Translating…";
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch("translate", { method: "POST", headers, body: JSON.stringify(body), signal });
    if (response.status === 403) getElement("key-field").hidden = false;
    renderResult(await response.json());
  } catch {
    if (!signal.aborted) renderResult({ error: "the server did not answer" });
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  translate();
});
text.addEventListener("input", () => {
  clearTimeout(debounceTimer);
  if (text.value.length <= MAX_SHORT_CHARACTERS) debounceTimer = setTimeout(translate, DEBOUNCE_MS);
});
text.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
source.addEventListener("change", () => {
  updateTargetOptions();
  translate();
});
target.addEventListener("change", translate);
sentence.addEventListener("change", renderAttention);

languages = await (await fetch("languages")).json();
const sources = languages.filter(({ targets }) => targets.length).map(({ code }) => createOption(code));
source.replaceChildren(...sources, new Option("Detect the language", "auto"));
updateTargetOptions();
