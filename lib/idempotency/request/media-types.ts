export const JSON_TYPE = /^application\/(?:[^;]*\+)?json\s*(?:;|$)/i;
export const FORM_TYPE = /^application\/x-www-form-urlencoded/i;
export const MULTIPART_TYPE = /^multipart\//i;
