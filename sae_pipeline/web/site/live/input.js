// The person's input: a text, a chat or a picture.

const TYPING_PAUSE = 200;
const FIRST_TEXT = "When I got home, the storm had flooded the kitchen, so I called";

const asDataUrl = blob => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), {onload: () => resolve(reader.result), onerror: () => reject(reader.error)});
  reader.readAsDataURL(blob);
});

function chatIn(view) {
  try {
    return JSON.parse(view.get("chat")).map(({role, content}) => ({role: String(role), content: String(content)}));
  } catch {
    return [{role: "user", content: "Tell me about the sea."}];
  }
}

// `changed` gets the input as the server takes it, or null while there is none, and whether it came from the URL.
function inputCard(can, view, changed) {
  const kinds = ["text", "chat", "picture"].filter(kind => can[kind]), editor = el("div", "editor");
  let kind = kinds.find(each => view.get(each) !== null) || kinds[0], pause, isFirst = true;

  function give(value) {
    clearTimeout(pause);
    // The URL gets a picture only as the model sees it, which is far smaller than the file.
    const inUrl = {text: value, chat: JSON.stringify(value), picture: isFirst ? value : null}[kind];
    view.set({text: null, chat: null, picture: null, [kind]: inUrl, ...!isFirst && {position: null}});
    changed(value ? {[kind]: value} : null, isFirst);
    isFirst = false;
  }

  function giveAfterPause(value) {
    clearTimeout(pause);
    pause = setTimeout(() => give(value), TYPING_PAUSE);
  }

  function textEditor() {
    const box = el("textarea", {ariaLabel: "Text", rows: 3, value: view.get("text") ?? FIRST_TEXT, oninput: () => giveAfterPause(box.value)});
    give(box.value);
    return box;
  }

  function chatEditor() {
    const turns = chatIn(view), node = el("div", "");

    function draw() {
      const rows = turns.map((turn, at) => {
        const role = el("select", {ariaLabel: `Role of turn ${at + 1}`, onchange() { turn.role = role.value; give(turns); }}, ["system", "user", "assistant"].map(name => el("option", {selected: name === turn.role}, name)));
        const box = el("textarea", {ariaLabel: `Turn ${at + 1}`, rows: 2, value: turn.content, oninput() { turn.content = box.value; giveAfterPause(turns); }});
        return el("div", "turn", role, box, turns.length > 1 && button("Remove", () => { turns.splice(at, 1); draw(); }));
      });
      const add = button("Add a turn", () => { turns.push({role: turns.at(-1)?.role === "user" ? "assistant" : "user", content: ""}); draw(); });
      node.replaceChildren(...rows, el("div", "controls", add));
      give(turns);
    }

    draw();
    return node;
  }

  function pictureEditor() {
    const outcome = resultArea(), mostBytes = 0.7 * can.mostBytes; // Base64 makes a file a third larger
    const read = file => file && outcome.run(async show => {
      if (file.size > mostBytes) throw new Error(`${file.name} is over the limit of ${short(mostBytes / 1e6)} MB. Use a smaller picture.`);
      give((await asDataUrl(file)).split(",")[1]);
      show();
    });
    const chooser = el("input", {type: "file", accept: "image/*", ariaLabel: "Picture", onchange: () => read(chooser.files[0])});
    const ondrop = event => { event.preventDefault(); read(event.dataTransfer.files[0]); };
    give(view.get("picture"));
    return el("div", "", el("label", {className: "drop", ondrop, ondragover: event => event.preventDefault()}, "Drop a picture here, or choose one. ", chooser), outcome.node);
  }

  function open(chosen) {
    kind = chosen;
    editor.replaceChildren({text: textEditor, chat: chatEditor, picture: pictureEditor}[kind]());
  }

  const chooser = el("select", {ariaLabel: "Kind of input", onchange: () => open(chooser.value)}, kinds.map(name => el("option", {selected: name === kind}, name)));
  open(kind);
  return card("", el("div", "controls", el("h2", "", "Your input"), kinds.length > 1 && chooser), editor,
    can.sourcesOfMixture && el("p", "note", `This SAE was trained on several sites. Your input runs at ${can.sourcesOfMixture}.`));
}
