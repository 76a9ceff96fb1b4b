// What outlasts a reload. Each tab has a chat of its own, which ends with it. Files are too large
// for a tab's storage, so they lie in the browser's database, under ids that the chat holds.

// No tab hears that another has closed, so files go once no page has opened with them for so long.
const FILE_LIFE_MS = 7 * 24 * 3600 * 1000;

// A browser may forbid all storage, or be out of room. The page then works on, and forgets.
export function recall(name, storage = "sessionStorage") {
  try {
    return JSON.parse(window[storage].getItem(name));
  } catch {
    return null;
  }
}

export function remember(name, value, storage = "sessionStorage") {
  try {
    window[storage].setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

// A new tab starts with what was last chosen in any.
export const recallChoice = (name) => recall(name) ?? recall(name, "localStorage");

export function rememberChoice(name, value) {
  remember(name, value);
  remember(name, value, "localStorage");
}

export function keepFile(id, file) {
  return transact((files, uses) => {
    files.put(file, id);
    uses.put(Date.now(), id);
  });
}

export function forgetFile(id) {
  return transact((...stores) => stores.forEach((store) => store.delete(id)));
}

// Those of the files that are still there, by id.
export async function recallFiles(ids) {
  const found = new Map();
  await transact((files, uses) => {
    for (const id of ids) {
      uses.put(Date.now(), id);
      files.get(id).onsuccess = ({ target }) => target.result && found.set(id, target.result);
    }
    uses.openCursor().onsuccess = ({ target: { result: use } }) => {
      if (use?.value < Date.now() - FILE_LIFE_MS) forgetFile(use.key);
      use?.continue();
    };
  });
  return found;
}

const STORES = ["files", "uses"];
const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("greenroom");
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  request.onsuccess = () => resolve(request.result);
  request.onerror = reject;
}).catch(() => null);

// Whether it was done.
async function transact(work) {
  try {
    const transaction = (await database).transaction(STORES, "readwrite");
    work(...STORES.map((name) => transaction.objectStore(name)));
    return await new Promise((resolve) => {
      transaction.oncomplete = () => resolve(true);
      transaction.onabort = () => resolve(false);
    });
  } catch {
    return false;
  }
}
