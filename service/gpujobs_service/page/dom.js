// Strings only ever become text nodes here, so nothing that a user wrote can turn into markup.

export const byId = (id) => document.getElementById(id);

/** `h("p.muted", "text", node)`. Children that are falsy are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

/** Writing the same text again would drop a selection in it, and have a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setState(node, state) {
  setText(node, state);
  node.dataset.state = state;
  return node;
}

/** The children of `parent`, one for each id. They are updated in place, and so keep their focus and selection. */
export class Rows {
  #rows = new Map();
  #parent;
  #create;

  /** `create(item)` gives `{node, update?, isHeld?}`. A row that is held outlasts its item. */
  constructor(parent, create) {
    this.#parent = parent;
    this.#create = create;
  }

  show(items) {
    const ids = new Set(items.map((item) => item.id));
    const held = new Set();
    for (const [id, row] of this.#rows) {
      if (ids.has(id)) continue;
      if (row.isHeld?.()) {
        held.add(row.node);
      } else {
        row.node.remove();
        this.#rows.delete(id);
      }
    }
    let next = this.#parent.firstChild;
    for (const item of items) {
      if (!this.#rows.has(item.id)) this.#rows.set(item.id, this.#create(item));
      const { node, update } = this.#rows.get(item.id);
      update?.(item);
      while (node.parentNode && held.has(next)) next = next.nextSibling;
      if (node === next) next = next.nextSibling;
      else this.#parent.insertBefore(node, next);
    }
  }

  clear() {
    this.#rows.clear();
    this.#parent.replaceChildren();
  }
}
