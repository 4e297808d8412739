// Makes the elements that every part of the page needs. `page.py` joins this file and the others into one script.
// Text from the data only ever becomes text nodes, through `make` and `textContent`.

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isShortcut = (event) => event.altKey || event.ctrlKey || event.metaKey;

/** Makes an element from a name such as "p.note", and its children, without those that are empty, null or false. */
function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function picture(sample) {
  const absent = make("span.absent", "This image cannot be shown.");
  if (!sample.picture) return absent;
  const image = Object.assign(make("img"), { src: sample.picture, alt: "", draggable: false });
  image.onerror = () => image.replaceWith(absent);
  return image;
}

/** Makes a button that copies the text of an element. Where a browser refuses, the text is left selected. */
function copyButton(element, what) {
  const button = Object.assign(make("button.copy", "Copy"), { title: `Copy the ${what}` });
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(element);
    // The selection's own text would lose the last line break.
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", element.textContent);
      event.preventDefault();
    };
    const isCopied = document.execCommand("copy"); // a notebook's frame may not use `navigator.clipboard`
    document.oncopy = null;
    if (!isCopied) return;
    getSelection().removeAllRanges();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}
