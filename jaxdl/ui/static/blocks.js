// Groups layers into blocks by their names. An item is {name, label, layers}; a block also has
// children, and any other item has one layer.

// "encoder/block_3_mlp/dense" is in "encoder", "encoder/block_3" and "encoder/block_3_mlp".
const enclosing = (name) => [...name.matchAll(/\/|(?<=\d)[_.-](?=\D)/g)].map(({ index }) => name.slice(0, index));

function blockTree(layers, name = "") {
  // A Flax module has an output of its own beside its parts, under the block's very name.
  const within = (layer) => [...enclosing(layer.name), layer.name].find(({ length }) => length > name.length) ?? name;
  const children = [...Map.groupBy(layers, within)].map(([own, members]) => {
    let item = members.length > 1 ? blockTree(members, own) : { name: members[0].name, layers: members };
    while (item.children?.length === 1) [item] = item.children;
    return { ...item, label: (name ? item.name.slice(name.length + 1) : item.name) || "(output)" };
  });
  return { name, layers, children };
}

const blocksIn = ({ children = [] }) => children.filter((item) => item.children).flatMap((item) => [item, ...blocksIn(item)]);

// The children of a block in rows. Each goes one row below the lowest of those that it reads, and an
// input just above its first reader. Without a graph they are stacked.
function rowsOf(items, isStacked) {
  const holder = new Map(items.flatMap((item) => item.layers.map(({ name }) => [name, item])));
  const read = (item) => item.layers.flatMap(({ node }) => node?.inputs ?? []).map((name) => holder.get(name));
  const rowOf = new Map();
  for (const item of items) {
    const isWired = !isStacked && item.layers.some(({ node }) => node);
    const above = isWired ? read(item).map((input) => rowOf.get(input) ?? -1) : [...rowOf.values()];
    rowOf.set(item, highest([-1, ...above]) + 1);
  }
  for (const input of items.filter(({ layers }) => !isStacked && layers.every(({ node }) => node?.inputs.length === 0))) {
    const readers = items.filter((item) => read(item).includes(input));
    if (readers.length) rowOf.set(input, lowest(readers.map((reader) => rowOf.get(reader))) - 1);
  }
  return [...Map.groupBy(items, (item) => rowOf.get(item))].sort(([a], [b]) => a - b).map(([, row]) => row);
}
