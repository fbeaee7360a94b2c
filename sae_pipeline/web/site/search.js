// Finding features by words. `features/search.py` ranks them the same way.

const MISSED = 6;

// A function from a feature's number to its rank. Lower is better, and every term must match.
function ranker(query, {features, files}) {
  const number = /^#?\d[\d,]*$/.test(query) ? +query.replace(/\D/g, "") : -1;
  const terms = query.toLowerCase().split(/\s+/).map(term => {
    const asWord = new RegExp(`(?<![\\p{L}\\p{N}_])${term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}(?![\\p{L}\\p{N}_])`, "u");
    const inFile = files.map(file => file.toLowerCase().includes(term));
    return (label, words, own) => {
      const inLabel = label.includes(term) && asWord.test(label.split(";")[0]);
      if (inLabel && (words[0] === term || !label.includes('"'))) return 1;
      if (words[0] === term) return 2;
      if (inLabel || words.includes(term)) return 3;
      if (label.includes(term) || words.some(word => word.includes(term))) return 4;
      return own.some(file => inFile[file]) ? 5 : MISSED;
    };
  });
  return feature => {
    const [label, words, own] = features[feature];
    return feature === number ? 0 : Math.max(...terms.map(rank => rank(label.toLowerCase(), words.map(word => word.toLowerCase()), own)));
  };
}
