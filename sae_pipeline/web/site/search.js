// Finding features by words and by meaning. `features/search.py` ranks them the same way.

const BY_MEANING = 3, HAS_WORDS = 4, MISSED = 7, CLOSER_WITH_WORDS = 0.2;

// A function from a feature's number to its rank. Lower is better, and every term but a function word must match.
function ranker(query, {features, files, functionWords}) {
  const number = /^#?\d[\d,]*$/.test(query) ? +query.replace(/\D/g, "") : -1;
  const written = query.toLowerCase().split(/\s+/), meant = written.filter(term => !functionWords.includes(term));
  const terms = (meant.length ? meant : written).map(term => {
    const asWord = new RegExp(`(?<![\\p{L}\\p{N}_])${term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}(?![\\p{L}\\p{N}_])`, "u");
    const inFile = files.map(file => file.toLowerCase().includes(term));
    return (label, words, own) => {
      const inLabel = label.includes(term) && asWord.test(label.split(";")[0]);
      if (inLabel && ((words[0] === term && label.split('"')[1] === term && !label.startsWith("mixed ")) || !label.includes('"'))) return 1;
      if (words[0] === term) return 2;
      if (inLabel || words.includes(term)) return HAS_WORDS;
      if (label.includes(term) || words.some(word => word.includes(term))) return 5;
      return own.some(file => inFile[file]) ? 6 : MISSED;
    };
  });
  return feature => {
    const [label, words, own] = features[feature];
    return feature === number ? 0 : Math.max(...terms.map(rank => rank(label.toLowerCase(), words.map(word => word.toLowerCase()), own)));
  };
}

// The closeness of each feature that is related to the query in meaning. The page has no embedder, so the build has
// listed the closest features of each common word, and of each word that a feature fires on.
async function related(summary, query) {
  const lists = [];
  for (const word of new Set(query.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu))) {
    const file = word.codePointAt(0) % summary.wordFileCount;
    const listed = summary.wordFiles.includes(file) ? await load(`words-${file}`) : {};
    if (Object.hasOwn(listed, word)) lists.push(listed[word]);
  }
  const toWords = new Map();
  for (const list of lists) {
    for (let at = 0; at < list.length; at += 2) toWords.set(list[at], [...toWords.get(list[at]) || [], list[at + 1] / 100]);
  }
  const mean = values => values.reduce((sum, value) => sum + value) / lists.length;
  const closeness = [...toWords].map(([feature, values]) => [feature, (mean(values) + Math.max(...values)) / 2]);
  return new Map(closeness.sort((a, b) => b[1] - a[1]).slice(0, summary.mostRelated));
}

// By feature, a number that sorts better matches first: its rank, and half its distance in meaning as the fraction.
async function matchOrder(summary, query) {
  const numbers = [...summary.columns.density.keys()];
  if (!query) return numbers.map(() => 0);
  if (globalThis.live) return live.matchOrder(numbers, query);
  const [index, closeness] = await Promise.all([load("search"), related(summary, query)]), rankOf = ranker(query, index);
  return numbers.map(number => {
    const rank = rankOf(number);
    if (rank < BY_MEANING || !closeness.has(number)) return rank;
    const distance = 1 + CLOSER_WITH_WORDS * (rank !== HAS_WORDS) - closeness.get(number);
    return BY_MEANING + distance.toFixed(2) / 2;
  });
}
