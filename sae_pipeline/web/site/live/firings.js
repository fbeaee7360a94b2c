// The features on each token or patch of the input.

const FIRINGS_LISTED = 14;

// `steerWith` takes a feature's number, if the model can be steered.
function firingsCards(summary, view, steerWith) {
  const shaded = resultArea(), list = el("div", "");
  let answer;
  const chosen = key => /^\d+$/.test(view.get(key) ?? "") ? +view.get(key) : null;

  function choose(key, value) {
    view.set({[key]: chosen(key) === value ? null : value});
    const focused = document.activeElement.id;
    draw((...children) => shaded.node.replaceChildren(...children.filter(Boolean))); // a request under way goes on
    if (focused) document.getElementById(focused)?.focus();
  }

  // Against the feature's own largest activation, since a dense feature is strong on every token.
  const shareOf = ([number, activation]) => Math.min(activation / (answer.features[number].max || activation), 1);
  const nameOf = number => `#${number} ${live.withName(answer.features[number], number).label || ""}`;

  function shadeAt(position) {
    const own = answer.firings[position].filter(([number]) => chosen("feature") === null || number === chosen("feature"));
    // Some feature is strong on nearly every token, so the full shade is kept for a chosen one.
    return Math.ceil((chosen("feature") === null ? 30 : 100) * Math.max(0, ...own.map(shareOf)));
  }

  function positionButton(position, ...children) {
    const title = answer.firings[position].slice(0, 5).map(([number, activation]) => `${short(activation)}  ${nameOf(number)}`).join("\n");
    const node = el("button", {className: "position", id: `position-${position}`, title, ariaPressed: String(chosen("position") === position), onclick: () => choose("position", position)}, ...children);
    if (!children.length) node.ariaLabel = `Patch ${position}`;
    return node;
  }

  function tokens() {
    return el("div", "tokens", answer.tokens.flatMap((token, position) => {
      const node = positionButton(position, visible(token) || "·");
      if (shadeAt(position)) node.style.background = tokenShade(shadeAt(position));
      return token.endsWith("\n") ? [node, el("br", "")] : node;
    }));
  }

  function patches() {
    const {grid, leading, picture} = answer;
    const shades = new Map(chosen("feature") === null ? [] : answer.firings.map((_, position) => [position, shadeAt(position)]));
    const node = heatMap({image: picture && `data:image/webp;base64,${picture}`, grid, leading, shades});
    const cells = el("div", "patches", Array.from({length: grid * grid}, (_, at) => positionButton(leading + at)));
    cells.style.gridTemplateColumns = `repeat(${grid}, 1fr)`;
    node.append(cells);
    return node;
  }

  // Those of the chosen position, or else each feature at its strongest in the whole input.
  function listedFirings(position) {
    if (position !== null) return answer.firings[position];
    const strongest = new Map(answer.firings.flat().sort((a, b) => a[1] - b[1]));
    return [...strongest].sort((a, b) => b[1] - a[1]);
  }

  function row(firing) {
    const [number, activation] = firing, feature = live.withName(answer.features[number], number);
    const label = el("button", {className: "choice", id: `firing-${number}`, ariaPressed: String(chosen("feature") === number), onclick: () => choose("feature", number)}, labelOf(feature));
    const strength = el("b", {className: "number", title: `${percent(shareOf(firing))} of its largest`}, short(activation));
    strength.style.background = tokenShade(100 * shareOf(firing));
    return el("div", "firing", strength, el("div", "", featureLink(number), " ", label), steerWith && button("Steer", () => steerWith(number)));
  }

  function draw(show) {
    const position = chosen("position") in answer.firings ? chosen("position") : null, feature = chosen("feature");
    const unit = answer.tokens ? "token" : "patch", firings = listedFirings(position), hasPositions = answer.tokens || answer.grid;
    const place = position === null ? "in the input" : answer.tokens ? ["on ", chip(answer.tokens[position])] : `on patch ${position}`;
    list.replaceChildren(card(["Strongest features ", place], firings.length ? firings.slice(0, FIRINGS_LISTED).map(row) : "No feature fires here."));
    const fires = feature in answer.features;
    const hint = feature === null ? `Choose a ${unit} to list its features, or a feature to see where it fires.`
      : [featureLink(feature), " ", feature in summary.columns.density && lazyLabel(summary, feature), fires ? " fires where it is shaded. " : " does not fire on this input. ", button("Show all", () => choose("feature", feature))];
    show((hasPositions || answer.picture) && card("", answer.tokens ? tokens() : patches(), hasPositions && el("p", "note hint", hint)));
  }

  const showInput = given => shaded.run(async (show, signal) => {
    try {
      answer = given && await ask("features", given, signal);
    } catch (error) {
      if (!signal.aborted) list.replaceChildren();
      throw error;
    }
    if (answer?.picture) view.set({picture: answer.picture});
    if (answer) return draw(show);
    list.replaceChildren();
    show();
  });
  return {shaded: shaded.node, listed: list, show: showInput};
}
