// The state that survives a reload. sessionStorage belongs to one tab, so a new tab starts without token or text.

const KEY_PREFIX = "dondo:";

/** Returns undefined if `action` throws, as it does when storage is blocked or over its quota. */
function accessStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return undefined;
  }
}

export function loadValue(key) {
  return accessStorage((storage) => JSON.parse(storage.getItem(KEY_PREFIX + key)));
}

/** Returns whether `value` was stored. If it was not, the previous value is removed. */
export function saveValue(key, value) {
  removeValue(key);
  return accessStorage((storage) => (storage.setItem(KEY_PREFIX + key, JSON.stringify(value)), true)) ?? false;
}

export function removeValue(key) {
  accessStorage((storage) => storage.removeItem(KEY_PREFIX + key));
}

export function listKeys(prefix = "") {
  const keys = accessStorage(Object.keys) ?? [];
  return keys.filter((key) => key.startsWith(KEY_PREFIX + prefix)).map((key) => key.slice(KEY_PREFIX.length));
}
