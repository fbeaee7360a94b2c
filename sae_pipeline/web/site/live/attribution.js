// Which features drive the model's prediction for the input.

function attributionCard(view) {
  const result = resultArea();
  const target = el("input", {ariaLabel: "Target", placeholder: "Token or class (optional)", value: view.get("target") ?? ""});
  let given;

  function effectRow([number, position, token, effect], features, largest) {
    const bar = el("span", `bar ${effect < 0 ? "against" : ""}`);
    bar.style.width = `${48 * Math.abs(effect) / largest}px`;
    const label = labelOf(live.withName(features[number], number));
    return [[bar, ` ${effect > 0 ? "+" : ""}${effect.toFixed(2)}`], token === null ? position : chip(token), [featureLink(number), " ", label]];
  }

  function explain() {
    if (!given) return;
    view.set({target: target.value});
    result.run(async (show, signal) => {
      show(el("p", "note", "Removing each feature in turn…"));
      const answer = await ask("attribute", {...given, target: target.value}, signal);
      const largest = Math.max(...answer.effects.map(each => Math.abs(each[3])), 1e-9);
      const lacksSpace = given.text && /^\p{L}/u.test(answer.target) && /\p{L}$/u.test(given.text) && answer.probability < 1e-3;
      show(el("p", "", "The model gives ", chip(answer.target), `a probability of ${percent(answer.probability)}. Each effect is how far its logit falls without that feature.`),
        answer.caveat && problem({message: answer.caveat}),
        lacksSpace && el("p", "note", "If you meant a new word, type a space in front of it."),
        table(["Effect", "At", "Feature"], answer.effects.map(each => effectRow(each, answer.features, largest)), [0]));
    });
  }

  function show(input, isFirst) {
    given = input;
    if (isFirst && view.get("target") !== null) return explain();
    view.set({target: null});
    result.clear();
  }

  return {show, node: card("", form(explain, el("h2", "", "What drives the prediction"), target, el("button", "", "Explain")), result.node)};
}
